// Runs the bodies of ops/general.

#include "backends/cpu/general.h"

#include "backends/cpu/kernels.h"
#include "ops/general/kernel_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/general.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

using general::kWidestRun;
constexpr int kRealsInRun = kWidestRun / kLanes;
using Run = Reals<kRealsInRun>;

HWY_INLINE Run Filled(float x) {
  Run run;
  for (int i = 0; i < kRealsInRun; ++i) run[i] = Splat(x);
  return run;
}

// A short or strided run goes through a buffer, so that it takes the same instructions as the rest.
HWY_NOINLINE void FillBuffer(ConstFloatPtr x, int64_t stride, int64_t count, float padding,
                             float* buffer) {
  for (int i = 0; i < kRealsInRun; ++i) hn::Store(Splat(padding), kReals, buffer + i * kLanes);
  if (stride == 1) {
    return ForEachVector({0, count}, [&](auto lanes) HWY_ATTR {
      hn::Store(lanes.Padded(lanes.Load(x), Splat(padding)), kReals, buffer + lanes.at);
    });
  }
  for (int64_t lane = 0; lane < count; ++lane) buffer[lane] = x.Get(lane * stride);
}

HWY_NOINLINE void EmptyBuffer(const float* buffer, FloatPtr y, int64_t stride, int64_t count) {
  if (stride == 1) {
    return ForEachVector({0, count},
                         [&](auto lanes) HWY_ATTR { lanes.Store(lanes.Load(buffer), y); });
  }
  for (int64_t lane = 0; lane < count; ++lane) y.Set(lane * stride, buffer[lane]);
}

template <typename T>
HWY_INLINE Run LoadWhole(const T* x) {
  Run run;
  for (int i = 0; i < kRealsInRun; ++i) run[i] = Lanes<true>{i * kLanes, kLanes}.Load(x);
  return run;
}

// A walk may leave a line of elements and come back later for what follows, which the processor
// cannot foresee.
template <typename T>
HWY_INLINE Run LoadAndFetchNext(const T* x) {
  for (size_t ahead = 0; ahead < kWidestRun * sizeof(T); ahead += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(x) + 512 + ahead, /*rw=*/0, /*locality=*/2);
  return LoadWhole(x);
}

HWY_INLINE void StoreWhole(const Run& run, float* y) {
  for (int i = 0; i < kRealsInRun; ++i) hn::StoreU(run[i], kReals, y + i * kLanes);
}
HWY_INLINE void StoreWhole(const Run& run, BFloat16* y) {
  const hn::ScalableTag<uint16_t> halves;
  for (int i = 0; i < kRealsInRun; i += 2) {
    hn::StoreU(hn::ConcatOdd(halves, hn::BitCast(halves, RoundUpperHalves(run[i + 1])),
                             hn::BitCast(halves, RoundUpperHalves(run[i]))),
               halves, &y[i * kLanes].bits);
  }
}

HWY_INLINE Run LoadRun(ConstFloatPtr x, int64_t stride, int64_t count, float padding) {
  if (HWY_LIKELY(count == kWidestRun)) {
    if (HWY_LIKELY(stride == 1))
      return x.is_bf16() ? LoadAndFetchNext(x.bf16()) : LoadAndFetchNext(x.f32());
    if (stride == 0) return Filled(x.Get(0));
  } else if (stride == 1 && count % kLanes == 0) {
    Run run = Filled(padding);
    for (int i = 0; i + 1 < kRealsInRun; ++i) {
      if (i * kLanes < count) run[i] = Lanes<true>{i * kLanes, kLanes}.Load(x);
    }
    return run;
  }
  alignas(64) std::array<float, kWidestRun> buffer;
  FillBuffer(x, stride, count, padding, buffer.data());
  return LoadWhole(buffer.data());
}

HWY_INLINE void StoreRun(const Run& run, FloatPtr y, int64_t stride, int64_t count) {
  if (HWY_LIKELY(count == kWidestRun && stride == 1))
    return y.is_bf16() ? StoreWhole(run, y.bf16()) : StoreWhole(run, y.f32());
  if (stride == 1 && count % kLanes == 0) {
    for (int i = 0; i + 1 < kRealsInRun; ++i) {
      if (i * kLanes < count) Lanes<true>{i * kLanes, kLanes}.Store(run[i], y);
    }
    return;
  }
  alignas(64) std::array<float, kWidestRun> buffer;
  StoreWhole(run, buffer.data());
  EmptyBuffer(buffer.data(), y, stride, count);
}

HWY_INLINE float Across(general::Reduction reduction, Real x) {
  if (reduction == general::Reduction::kSum) return hn::ReduceSum(kReals, x);
  if (!hn::AllFalse(kReals, hn::IsNaN(x))) return NAN;
  return reduction == general::Reduction::kMax ? hn::ReduceMax(kReals, x)
                                               : hn::ReduceMin(kReals, x);
}

// Highway's functions are right only for some arguments. Any above 104 makes an exponential
// overflow.
HWY_INLINE Real BelowOverflow(Real x) { return hn::IfThenElse(x > Splat(104), Splat(104), x); }
HWY_INLINE Real FullExp(Real x) { return Exp(BelowOverflow(x)); }
HWY_NOINLINE Real Expm1(Real x) {
  return hn::IfThenElse(hn::Abs(x) < Splat(16), hn::Expm1(kReals, x), FullExp(x) - Splat(1));
}
HWY_NOINLINE Real Log(Real x) {
  const Real special =
      hn::IfThenElse(x == Splat(0), Splat(-INFINITY), hn::IfThenElse(x < Splat(0), Splat(NAN), x));
  return hn::IfThenElse(hn::And(x > Splat(0), x < Splat(INFINITY)), hn::Log(kReals, x), special);
}
// The quotient makes up for the rounding of 1 + x.
HWY_INLINE Real Log1p(Real x) {
  const Real sum = x + Splat(1);
  return hn::IfThenElse(hn::Or(sum == Splat(1), x == Splat(INFINITY)), x,
                        Log(sum) * (x / (sum - Splat(1))));
}

// For the functions that models seldom apply to large tensors.
HWY_NOINLINE Real EachLane(float (*function)(float, float), Real a, Real b) {
  alignas(64) std::array<float, kLanes> first;
  alignas(64) std::array<float, kLanes> second;
  hn::Store(a, kReals, first.data());
  hn::Store(b, kReals, second.data());
  for (int64_t lane = 0; lane < kLanes; ++lane) first[lane] = function(first[lane], second[lane]);
  return hn::Load(kReals, first.data());
}
float SinOfFirst(float x, float) { return sinf(x); }
float CosOfFirst(float x, float) { return cosf(x); }
HWY_INLINE Real Sin(Real x) { return EachLane(SinOfFirst, x, x); }
HWY_INLINE Real Cos(Real x) { return EachLane(CosOfFirst, x, x); }
HWY_INLINE Real Atan2(Real a, Real b) { return EachLane(atan2f, a, b); }
HWY_INLINE Real Pow(Real a, Real b) { return EachLane(powf, a, b); }
HWY_INLINE Real Fmod(Real a, Real b) { return EachLane(fmodf, a, b); }

#include "ops/general/bodies.inc"

// The body is a copy, so that the compiler knows that no store changes it.
template <typename Body>
HWY_NOINLINE HWY_FLATTEN void ComputeItems(const Body body,  // NOLINT(performance-*)
                                           const general::Walk& walk, Range items) {
  // A step on an axis also takes all faster axes back to their starts.
  std::array<general::Axis, general::kMostAxes + 3> steps;
  std::array<int64_t, steps.size()> left;
  general::Offsets back = {};
  int64_t rest = items.begin;
  for (int k = 0; k < walk.rank; ++k) {
    steps[k] = walk.axes[k];
    left[k] = steps[k].size - rest % steps[k].size;
    rest /= steps[k].size;
    for (int c = 0; c < general::kChannels; ++c) {
      steps[k].strides[c] -= back[c];
      back[c] += (steps[k].size - 1) * walk.axes[k].strides[c];
    }
  }
  left[walk.rank] = INT64_MAX;

  general::Lanes lanes = walk.LanesOf(items.begin);
  for (int64_t count = items.size(); count > 0; --count) {
    lanes.count = walk.CountAt(lanes.at);
    Compute(body, lanes);
    int k = 0;
    for (; --left[k] == 0; ++k) left[k] = steps[k].size;
    for (int c = 0; c < general::kChannels; ++c) lanes.at[c] += steps[k].strides[c];
  }
}

void ComputeRange(const general::Body& body, const general::Walk& walk, Range items) {
  std::visit([&](const auto& own) HWY_ATTR { ComputeItems(own, walk, items); }, body);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(ComputeRange);

class GeneralKernel : public Kernel {
 public:
  GeneralKernel(const KernelSetup& setup, general::KernelPlan plan) : plan_(std::move(plan)) {
    for (const general::Pass& pass : plan_.passes) {
      passes_.push_back(ParallelKernel(setup, {pass.walk.items, pass.walk.width * pass.terms},
                                       [&pass](const KernelArgs& args, Range own) {
                                         HWY_DYNAMIC_DISPATCH(ComputeRange)(pass.body(args),
                                                                            pass.walk, own);
                                       }));
    }
  }

  size_t scratch_bytes() const override { return plan_.scratch_bytes; }

  absl::Status Run(const KernelArgs& args) override {
    for (size_t i = 0; i < passes_.size(); ++i) {
      if (plan_.passes[i].IsNeeded(args)) LS_TRY(passes_[i]->Run(args));
    }
    return absl::OkStatus();
  }

 private:
  general::KernelPlan plan_;
  std::vector<std::unique_ptr<Kernel>> passes_;
};

}  // namespace

void RegisterGeneral(Registry& registry) {
  for (const auto& [op, planner] : general::KernelPlanners()) {
    const auto prepare = [planner](const KernelSetup& setup) -> KernelOrError {
      LS_TRY_ASSIGN(general::KernelPlan plan, planner(setup, general::kWidestRun));
      return std::make_unique<GeneralKernel>(setup, std::move(plan));
    };
    AddKernel(registry, op, prepare, KernelTypes::kMixed);
  }
}

}  // namespace lockstep::cpu
#endif
