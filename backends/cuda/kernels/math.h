// The formulas of ops/elementwise_math.inc, for one float at a time. Kernels compute in float32,
// whichever type their operands are stored in.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_MATH_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_MATH_H_

#include <cmath>

#include "backends/cuda/kernels/launch.h"
#include "core/tensor/float_ptr.h"
#include "ops/optimizers.h"

namespace lockstep::cuda {

#define LOCKSTEP_MATH __device__ inline

using Real = float;
using Word = uint32_t;

LOCKSTEP_MATH Real Splat(float x) { return x; }
LOCKSTEP_MATH Word SplatWord(uint32_t x) { return x; }
LOCKSTEP_MATH Real Abs(Real x) { return fabsf(x); }
#ifdef __CUDA_ARCH__
// The exact forms take so many instructions that an activation could not keep up with the memory.
LOCKSTEP_MATH Real Exp(Real x) {
  Real power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504F));
  return power;
}
LOCKSTEP_MATH Real Quotient(Real a, Real b) {
  Real inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  return a * inverse;
}
#else
LOCKSTEP_MATH Real Exp(Real x) { return expf(x); }
LOCKSTEP_MATH Real Quotient(Real a, Real b) { return a / b; }
#endif
LOCKSTEP_MATH Real Sqrt(Real x) { return sqrtf(x); }
LOCKSTEP_MATH Real Tanh(Real x) { return tanhf(x); }
LOCKSTEP_MATH Real IfThenElse(bool condition, Real yes, Real no) { return condition ? yes : no; }
template <int kBits>
LOCKSTEP_MATH Word ShiftRight(Word x) {
  return x >> kBits;
}

#include "ops/elementwise_math.inc"

LOCKSTEP_MATH float InverseDeviation(float variance, float eps) { return 1 / Sqrt(variance + eps); }

LOCKSTEP_MATH float Widen(float x) { return x; }
LOCKSTEP_MATH float Widen(BFloat16 x) { return x.ToFloat(); }

// Does what FloatPtr::Set does, but rounds in one instruction.
LOCKSTEP_MATH void Store(FloatPtr target, int64_t at, float value) {
#ifdef __CUDA_ARCH__
  if (target.is_bf16()) {
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    target.bf16()[at] = {bits};
    return;
  }
#endif
  target.Set(at, value);
}

// Two sums that are taken in one pass.
template <typename T>
struct PairOf {
  __device__ PairOf operator+(const PairOf& other) const {
    return {first + other.first, second + other.second};
  }

  T first = 0;
  T second = 0;
};
using Pair = PairOf<double>;

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_MATH_H_
