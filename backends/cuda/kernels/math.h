// The formulas of ops/elementwise_math.inc, for one float at a time.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_MATH_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_MATH_H_

#include <cmath>

#include "backends/cuda/kernels/launch.h"
#include "ops/optimizers.h"

namespace lockstep::cuda {

#define LOCKSTEP_MATH __device__ inline

using Real = float;
using Word = uint32_t;

LOCKSTEP_MATH Real Splat(float x) { return x; }
LOCKSTEP_MATH Word SplatWord(uint32_t x) { return x; }
LOCKSTEP_MATH Real Abs(Real x) { return fabsf(x); }
LOCKSTEP_MATH Real Exp(Real x) { return expf(x); }
LOCKSTEP_MATH Real Sqrt(Real x) { return sqrtf(x); }
LOCKSTEP_MATH Real Tanh(Real x) { return tanhf(x); }
LOCKSTEP_MATH Real IfThenElse(bool condition, Real yes, Real no) { return condition ? yes : no; }
template <int kBits>
LOCKSTEP_MATH Word ShiftRight(Word x) {
  return x >> kBits;
}

#include "ops/elementwise_math.inc"

// Two sums that are taken in one pass.
struct Pair {
  __device__ Pair operator+(const Pair& other) const {
    return {first + other.first, second + other.second};
  }

  double first = 0;
  double second = 0;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_MATH_H_
