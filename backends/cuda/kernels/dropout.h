#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_DROPOUT_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_DROPOUT_H_

#include "backends/cuda/kernels/pack.h"
#include "ops/dropout.h"

namespace lockstep::cuda {

struct DropoutMask {
  DropoutMask At(const DrawPosition* draws) const {
    return {draws, sample_elements, layer, threshold, scale};
  }

  // A thread reads this once, so that the keys' common part is derived only once.
  __device__ DrawPosition Position() const {
    return position != nullptr ? *position : DrawPosition();
  }

  template <int N>
  __device__ Pack<N> Apply(const DrawPosition& draws, int64_t at, const Pack<N>& x) const {
    if (position == nullptr) return x;
    const int64_t sample = at / sample_elements;
    const uint64_t key = DropoutKey(draws, layer, sample);
    const auto first = static_cast<Word>(at - sample * sample_elements);
    return PackOf<N>([&](int lane) {
      return x[lane] * (ShiftRight<1>(RandomWord(key, first + lane)) < threshold ? 0 : scale);
    });
  }

  const DrawPosition* position = nullptr;  // If it is null, nothing is dropped.
  int64_t sample_elements = kWidest;
  int64_t layer = 0;
  uint32_t threshold = 0;
  float scale = 1;
};

struct Dropout {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    const Fetched<P> values(x, at);
    const Fetched<P> addends(addend, at);
    Store(y, at, mask.Apply(mask.Position(), at, *values) + *addends);
  }

  DropoutMask mask;
  ConstFloatPtr x;
  ConstFloatPtr addend;  // May be null.
  FloatPtr y;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_DROPOUT_H_
