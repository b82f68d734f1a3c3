// The body that turns the bytes of uploaded images into their values.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LEVELS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LEVELS_H_

#include "backends/cuda/kernels/math.h"

namespace lockstep::cuda {

// A call takes kWidth elements, which must lie in one group.
template <int kWidth>
struct LookUpLevels {
  template <typename T>
  struct alignas(kWidth * sizeof(T)) Run {
    T at[kWidth];  // NOLINT(modernize-avoid-c-arrays)
  };

  __device__ void operator()(int64_t i) const {
    const float* row = table + i / calls_per_group % groups * (UINT8_MAX + 1);
    const Run<uint8_t> in = reinterpret_cast<const Run<uint8_t>*>(levels)[i];
    Run<float> out;
    for (int k = 0; k < kWidth; ++k) out.at[k] = row[in.at[k]];
    reinterpret_cast<Run<float>*>(values)[i] = out;
  }

  const uint8_t* levels;
  const float* table;
  float* values;
  int64_t groups;
  int64_t calls_per_group;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LEVELS_H_
