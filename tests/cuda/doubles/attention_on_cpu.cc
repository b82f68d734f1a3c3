#include "tests/cuda/doubles/nvcc.h"
#include "tests/cuda/doubles/ptx.h"
// The kernels come after them.
#include "backends/cuda/kernels/attention.cu"         // NOLINT(bugprone-suspicious-include)
#include "backends/cuda/kernels/biased_attention.cu"  // NOLINT(bugprone-suspicious-include)
