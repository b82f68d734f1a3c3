#include "tests/cuda/doubles/nvcc.h"
// The kernels come after it.
#include "backends/cuda/kernels/general.cu"  // NOLINT(bugprone-suspicious-include)
