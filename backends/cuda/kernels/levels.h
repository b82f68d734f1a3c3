// The body that turns the bytes of uploaded images into their values.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LEVELS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LEVELS_H_

#include "backends/cuda/kernels/pack.h"

namespace lockstep::cuda {

struct LookUpLevels {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    const float* row = table + at / group_elements % groups * (UINT8_MAX + 1);
    StorePack(values + at, PackOf<P::kWidth>([&](int lane) { return row[levels[at + lane]]; }));
  }

  const uint8_t* levels;
  const float* table;
  float* values;
  int64_t groups;
  int64_t group_elements;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LEVELS_H_
