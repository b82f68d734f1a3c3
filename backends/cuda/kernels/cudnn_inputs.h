// Puts an attention op's DrawPosition into the form that cuDNN takes.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_CUDNN_INPUTS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_CUDNN_INPUTS_H_

#include "backends/cuda/kernels/launch.h"
#include "ops/dropout.h"

namespace lockstep::cuda {

// The seed depends on the step, the layer and the first sample's position.
struct SeedDropout {
  __device__ void operator()(int64_t /*i*/) const {
    *seed = DropoutKey(*position, layer, 0);
    *offset = 0;
  }

  const DrawPosition* position;
  int64_t layer;
  uint64_t* seed;
  uint64_t* offset;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_CUDNN_INPUTS_H_
