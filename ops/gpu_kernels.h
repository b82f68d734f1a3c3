// The fused and joined ops (core/graph/kernel.h) that a GPU has kernels for. The CUDA plugin
// registers these names, and so does the GPU that is only planned. A list includes its plain ops.

#ifndef LOCKSTEP_OPS_GPU_KERNELS_H_
#define LOCKSTEP_OPS_GPU_KERNELS_H_

#include "core/base/attrs.h"

namespace lockstep {

struct GpuKernels {
  GpuKernels();

  Strings All() const;

  Strings elementwise_pairs;
  Strings dropouts;
  Strings column_sums;
  Strings row_norms;
  Strings row_norm_gradients;
  Strings batch_norms;
  Strings batch_norm_gradients;
  Strings embedding_gradients;
  Strings convolutions;
  Strings products;
};

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_GPU_KERNELS_H_
