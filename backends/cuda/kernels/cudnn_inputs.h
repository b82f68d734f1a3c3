// Bodies that put an attention op's extra inputs into the form that cuDNN takes.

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

// Finds the first and the last position of each position's segment.
struct FindSegmentEnds {
  __device__ void operator()(int64_t i) const {
    const int64_t at = i % length;
    const int32_t* const sample = ids + (i - at);
    int64_t first = at, last = at;
    while (first > 0 && sample[first - 1] == ids[i]) --first;
    while (last + 1 < length && sample[last + 1] == ids[i]) ++last;
    firsts[i] = static_cast<int32_t>(first);
    lasts[i] = static_cast<int32_t>(last);
  }

  const int32_t* ids;
  int64_t length;
  int32_t* firsts;
  int32_t* lasts;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_CUDNN_INPUTS_H_
