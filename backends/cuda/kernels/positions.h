#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_POSITIONS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_POSITIONS_H_

#include "backends/cuda/kernels/pack.h"

namespace lockstep::cuda {

struct AddPositions {
  template <typename P>
  __device__ void operator()(P, int64_t at) const {
    const Fetched<P> values(x, at);
    Store(y, at, PackAt<P::kWidth>(table, at % sample_elements) + *values);
  }

  ConstFloatPtr x;
  const float* table;
  FloatPtr y;
  int64_t sample_elements;
};

// One thread sums each pack of the table's gradient.
struct SumPositions {
  template <typename P>
  __device__ void operator()(P, int64_t first) const {
    Pack<P::kWidth> sum = {};
    for (int64_t at = first; first < sample_elements && at < elements; at += sample_elements)
      sum = sum + *Fetched<P>(dy, at);
    StorePack(table + first, sum);
  }

  ConstFloatPtr dy;
  float* table;
  int64_t elements;
  int64_t sample_elements;
};

struct alignas(8) Rotation {
  float cosine;
  float sine;
};

// One thread handles each position and pair. The power is computed in float64, since late positions
// magnify its error.
struct FindRotations {
  __device__ void operator()(int64_t i) const {
    const float exponent = static_cast<float>(i % pairs) / static_cast<float>(pairs);
    const float frequency = sign / static_cast<float>(pow(double{theta}, double{exponent}));
    const int64_t position = i / pairs;
    const float angle = static_cast<float>(position) * frequency;
    rotations[i] = {cosf(angle), sinf(angle)};
  }

  Rotation* rotations;
  int64_t pairs;
  float theta;
  float sign;
};

// One thread rotates each pack of pairs of features. x and y may be the same memory.
struct Rotate {
  template <typename P>
  __device__ void operator()(P, int64_t i) const {
    constexpr int N = P::kWidth;
    const int64_t head = i / pairs;
    const int64_t at = i + head * pairs;
    const Fetched<P> first(x, at);
    const Fetched<P> second(x, at + pairs);
    const auto by = PackAt<N>(rotations, head / heads % length * pairs + i % pairs);
    const auto cosine = PackOf<N>([&](int lane) { return by[lane].cosine; });
    const auto sine = PackOf<N>([&](int lane) { return by[lane].sine; });
    Store(y, at, *first * cosine - *second * sine);
    Store(y, at + pairs, *second * cosine + *first * sine);
  }

  ConstFloatPtr x;
  const Rotation* rotations;
  FloatPtr y;
  int64_t length;
  int64_t heads;
  int64_t pairs;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_POSITIONS_H_
