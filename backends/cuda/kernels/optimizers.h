// The optimizers update in place, in one pass. Their coefficients are worked out on the device,
// where the step's scalars are, once rather than by every thread.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_

#include <cstring>

#include "backends/cuda/kernels/math.h"

namespace lockstep::cuda {

template <typename Settings, typename Coefficients>
struct FindCoefficients {
  __device__ void operator()(int64_t) const { *coefficients = settings.At(*scalars); }

  Settings settings;
  const StepScalars* scalars;
  Coefficients* coefficients;
};

// Loads and stores element `index` of the state's arrays, and adds up the bits that pass through.
struct CheckedElement {
  __device__ static uint32_t BitsOf(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
  }
  __device__ float Load(const float* array) {
    const float value = array[index];
    words.read += BitsOf(value);
    return value;
  }
  __device__ void Store(float value, float* array) {
    array[index] = value;
    words.written += BitsOf(value);
  }

  int64_t index;
  UpdateChecksums words;
};

struct SgdStep {
  __device__ void operator()(CheckedElement& state) const {
    const SgdCoefficients c = *coefficients;
    const float weight = state.Load(weights);
    float direction = DescentGradient(c.descent, gradients[state.index], weight);
    if (velocities != nullptr) {
      float velocity = state.Load(velocities);
      direction = SgdMomentum(c, direction, velocity);
      state.Store(velocity, velocities);
    }
    state.Store(weight - c.lr * direction, weights);
  }

  const SgdCoefficients* coefficients;
  const float* gradients;
  float* weights;
  float* velocities;  // May be null.
};

struct AdamStep {
  __device__ void operator()(CheckedElement& state) const {
    const AdamCoefficients c = *coefficients;
    const float weight = state.Load(weights);
    float mean = state.Load(means);
    float square = state.Load(squares);
    AdamMoments(c, DescentGradient(c.descent, gradients[state.index], weight), mean, square);
    state.Store(mean, means);
    state.Store(square, squares);
    if (peak_squares != nullptr) {
      square = fmaxf(square, state.Load(peak_squares));
      state.Store(square, peak_squares);
    }
    state.Store(AdamWeight(c, weight, mean, square), weights);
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
  template <typename Team>
  __device__ void operator()(int64_t part, const Team& team) const {
    const int64_t begin = part * kUpdatesPerPart;
    const int64_t size = count - begin < kUpdatesPerPart ? count - begin : kUpdatesPerPart;
    const UpdateChecksums sums = team.Sum(size, [&](int64_t i) {
      CheckedElement state = {begin + i};
      step(state);
      const auto factor = static_cast<uint32_t>(2 * (first_word + state.index) + 1);
      return UpdateChecksums{state.words.read * factor, state.words.written * factor};
    });
    if (team.leads()) parts[part] = sums;
  }

  Step step;
  int64_t count;
  int64_t first_word;
  UpdateChecksums* parts;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_
