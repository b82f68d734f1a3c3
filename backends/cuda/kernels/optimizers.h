// The optimizers update in place, in one pass. Their coefficients are worked out on the device,
// where the step's scalars are, once rather than by every thread.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_

#include "backends/cuda/kernels/math.h"

namespace lockstep::cuda {

template <typename Settings, typename Coefficients>
struct FindCoefficients {
  __device__ void operator()(int64_t) const { *coefficients = settings.At(*scalars); }

  Settings settings;
  const StepScalars* scalars;
  Coefficients* coefficients;
};

struct SgdStep {
  __device__ void operator()(int64_t i) const {
    const SgdCoefficients c = *coefficients;
    float direction = DescentGradient(c.descent, gradients[i], weights[i]);
    if (velocities != nullptr) direction = SgdMomentum(c, direction, velocities[i]);
    weights[i] -= c.lr * direction;
  }

  const SgdCoefficients* coefficients;
  const float* gradients;
  float* weights;
  float* velocities;  // May be null.
};

struct AdamStep {
  __device__ void operator()(int64_t i) const {
    const AdamCoefficients c = *coefficients;
    const float weight = weights[i];
    float mean = means[i];
    float square = squares[i];
    AdamMoments(c, DescentGradient(c.descent, gradients[i], weight), mean, square);
    means[i] = mean;
    squares[i] = square;
    if (peak_squares != nullptr) peak_squares[i] = square = fmaxf(square, peak_squares[i]);
    weights[i] = AdamWeight(c, weight, mean, square);
  }

  const AdamCoefficients* coefficients;
  const float* gradients;
  float* weights;
  float* means;
  float* squares;
  float* peak_squares;  // May be null.
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_OPTIMIZERS_H_
