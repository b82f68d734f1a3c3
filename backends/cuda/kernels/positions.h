#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_POSITIONS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_POSITIONS_H_

#include <array>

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

// One thread handles each position and each of `count` frequencies, which travel with the launch.
struct FindRotations {
  static constexpr int64_t kMostFrequencies = 64;

  __device__ void operator()(int64_t i) const {
    const int64_t row = i / count;
    const int64_t position = positions == nullptr ? row : positions[row];
    const float angle = static_cast<float>(position) * frequencies[i % count];
    float* const cosine = cosines + row * 2 * pairs + i % count;
    cosine[0] = cosf(angle);
    cosine[pairs] = sinf(angle);
  }

  const int32_t* positions;
  float* cosines;
  int64_t pairs;
  int64_t count;
  std::array<float, kMostFrequencies> frequencies;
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
    const int64_t turn = head / heads % period * 2 * pairs + i % pairs;
    const auto cosine = PackAt<N>(rotations, turn);
    const auto forward = PackAt<N>(rotations, turn + pairs);
    const auto sine = PackOf<N>([&](int lane) { return sign * forward[lane]; });
    Store(y, at, *first * cosine - *second * sine);
    Store(y, at + pairs, *second * cosine + *first * sine);
  }

  ConstFloatPtr x;
  const float* rotations;
  FloatPtr y;
  int64_t period;  // The rotations' number of rows.
  int64_t heads;
  int64_t pairs;
  float sign;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_POSITIONS_H_
