// Runs the bodies of ops/general, with one lane for each thread.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_GENERAL_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_GENERAL_H_

#include "backends/cuda/kernels/math.h"
#include "ops/general/bodies.h"

namespace lockstep::cuda::one_lane {

inline constexpr int kRealsInRun = 1;
using Run = std::array<Real, kRealsInRun>;

LOCKSTEP_MATH Run Filled(float x) { return {x}; }
LOCKSTEP_MATH Run LoadRun(ConstFloatPtr x, int64_t, int64_t, float) { return {x.Get(0)}; }
LOCKSTEP_MATH void StoreRun(const Run& run, FloatPtr y, int64_t, int64_t) { Store(y, 0, run[0]); }
LOCKSTEP_MATH float Across(general::Reduction, Real x) { return x; }

LOCKSTEP_MATH bool And(bool a, bool b) { return a && b; }
LOCKSTEP_MATH bool Or(bool a, bool b) { return a || b; }
LOCKSTEP_MATH bool IsNaN(Real x) { return std::isnan(x); }

LOCKSTEP_MATH Real FullExp(Real x) { return expf(x); }
LOCKSTEP_MATH Real Expm1(Real x) { return expm1f(x); }
LOCKSTEP_MATH Real Log(Real x) { return logf(x); }
LOCKSTEP_MATH Real Log1p(Real x) { return log1pf(x); }
LOCKSTEP_MATH Real Atan2(Real a, Real b) { return atan2f(a, b); }
LOCKSTEP_MATH Real Sin(Real x) { return sinf(x); }
LOCKSTEP_MATH Real Cos(Real x) { return cosf(x); }
LOCKSTEP_MATH Real Pow(Real a, Real b) { return powf(a, b); }
LOCKSTEP_MATH Real Fmod(Real a, Real b) { return fmodf(a, b); }
LOCKSTEP_MATH Real Floor(Real x) { return floorf(x); }
LOCKSTEP_MATH Real Ceil(Real x) { return ceilf(x); }
LOCKSTEP_MATH Real Round(Real x) { return rintf(x); }
LOCKSTEP_MATH Real Trunc(Real x) { return truncf(x); }

#include "ops/general/bodies.inc"

template <typename Body>
struct OnWalk {
  __device__ void operator()(int64_t item) const {
    Compute(body, general::Lanes{walk.OffsetsOf(item), {}, 1});
  }

  general::Walk walk;
  Body body;
};

}  // namespace lockstep::cuda::one_lane

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_GENERAL_H_
