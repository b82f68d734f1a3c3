// The optimizers update in place, in one pass. Their coefficients are worked out on the device,
// where the step's scalars are, once rather than by every thread.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_

#include "backends/cuda/kernels/pack.h"

namespace lockstep::cuda {

template <typename Settings, typename Coefficients>
struct FindCoefficients {
  __device__ void operator()(int64_t) const { *coefficients = settings.At(*scalars); }

  Settings settings;
  const StepScalars* scalars;
  Coefficients* coefficients;
};

// Loads and stores one pack of the state's arrays, and adds up the bits that pass through.
template <int N>
struct CheckedPack {
  __device__ Pack<N> Load(const float* array) {
    const Pack<N> values = PackAt<N>(array, at);
    words.read += Checksum(values);
    return values;
  }
  __device__ void Store(const Pack<N>& values, float* array) {
    StorePack(array + at, values);
    words.written += Checksum(values);
  }
  __device__ uint32_t Checksum(const Pack<N>& values) const {
    uint32_t sum = 0;
    ForLanes<N>([&](int lane) { sum += BitsAs<uint32_t>(values[lane]) * (2 * (word + lane) + 1); });
    return sum;
  }

  int64_t at;
  uint32_t word;  // The number that the checksum gives to the pack's first element.
  UpdateChecksums words;
};

struct SgdStep {
  template <int N>
  __device__ void operator()(CheckedPack<N>& state) const {
    const SgdCoefficients c = *coefficients;
    const Pack<N> gradient = PackAt<N>(gradients, state.at);
    const Pack<N> weight = state.Load(weights);
    Pack<N> velocity = velocities != nullptr ? state.Load(velocities) : Pack<N>();
    Pack<N> direction = PackOf<N>(
        [&](int lane) { return DescentGradient(c.descent, gradient[lane], weight[lane]); });
    if (velocities != nullptr) {
      ForLanes<N>(
          [&](int lane) { direction[lane] = SgdMomentum(c, direction[lane], velocity[lane]); });
      state.Store(velocity, velocities);
    }
    state.Store(weight - direction * c.lr, weights);
  }

  const SgdCoefficients* coefficients;
  const float* gradients;
  float* weights;
  float* velocities;  // May be null.
};

struct AdamStep {
  template <int N>
  __device__ void operator()(CheckedPack<N>& state) const {
    const AdamCoefficients c = *coefficients;
    const Pack<N> gradient = PackAt<N>(gradients, state.at);
    Pack<N> weight = state.Load(weights);
    Pack<N> mean = state.Load(means);
    Pack<N> square = state.Load(squares);
    ForLanes<N>([&](int lane) {
      AdamMoments(c, DescentGradient(c.descent, gradient[lane], weight[lane]), mean[lane],
                  square[lane]);
    });
    state.Store(mean, means);
    state.Store(square, squares);
    if (peak_squares != nullptr) {
      const Pack<N> peak = state.Load(peak_squares);
      ForLanes<N>([&](int lane) { square[lane] = fmaxf(square[lane], peak[lane]); });
      state.Store(square, peak_squares);
    }
    ForLanes<N>(
        [&](int lane) { weight[lane] = AdamWeight(c, weight[lane], mean[lane], square[lane]); });
    state.Store(weight, weights);
  }

  const AdamCoefficients* coefficients;
  const float* gradients;
  float* weights;
  float* means;
  float* squares;
  float* peak_squares;  // May be null.
};

inline constexpr int64_t kUpdatesPerPart = 8192;

// Applies `step` to each part of the elements, and gives that part's checksums.
template <typename Step>
struct UpdateParts {
  template <typename P, typename Team>
  __device__ void operator()(P, int64_t part, const Team& team) const {
    constexpr int N = P::kWidth;
    const int64_t end = count / kUpdatesPerPart > part ? (part + 1) * kUpdatesPerPart : count;
    UpdateChecksums own;
    for (int64_t at = part * kUpdatesPerPart + team.rank() * N; at < end; at += team.size() * N) {
      CheckedPack<N> state = {at, static_cast<uint32_t>(first_word + at)};
      step(state);
      own = own + state.words;
    }
    const UpdateChecksums sums = team.Sum(own);
    if (team.leads()) parts[part] = sums;
  }

  Step step;
  int64_t count;
  int64_t first_word;
  UpdateChecksums* parts;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_
