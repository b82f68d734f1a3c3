#include "ops/optimizers.h"

#include <xmmintrin.h>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/optimizers.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// State whose gradient is zero decays through the denormal numbers, on which some processors are
// a hundred times slower. This treats them as zero while it lives.
class FlushDenormals {
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000;
  static constexpr unsigned kFlushOperands = 0x0040;
  unsigned saved_ = _mm_getcsr();
};

// Sgd and Adam update their outputs in place. The coefficients are passed by value so that the
// compiler can keep them in registers.
void Sgd(SgdCoefficients c, const KernelArgs& args, Range range) {
  const FlushDenormals flush;
  const float* gradients = args.in(1);
  float* weights = args.out(0);
  float* velocities = args.outputs.size() > 1 ? args.out(1) : nullptr;
  ForEachVector(range, [=](auto lanes) HWY_ATTR {
    const Real weight = lanes.Load(weights);
    Real direction = DescentGradient(c.descent, lanes.Load(gradients), weight);
    if (velocities != nullptr) {
      Real velocity = lanes.Load(velocities);
      direction = SgdMomentum(c, direction, velocity);
      lanes.Store(velocity, velocities);
    }
    lanes.Store(weight - Splat(c.lr) * direction, weights);
  });
}

void Adam(AdamCoefficients c, const KernelArgs& args, Range range) {
  const FlushDenormals flush;
  const float* gradients = args.in(1);
  float* weights = args.out(0);
  float* means = args.out(1);
  float* squares = args.out(2);
  float* peak_squares = args.outputs.size() > 3 ? args.out(3) : nullptr;
  ForEachVector(range, [=](auto lanes) HWY_ATTR {
    FetchAhead(gradients + lanes.at);
    FetchAhead(weights + lanes.at);
    FetchAhead(means + lanes.at);
    FetchAhead(squares + lanes.at);
    const Real weight = lanes.Load(weights);
    Real mean = lanes.Load(means);
    Real square = lanes.Load(squares);
    AdamMoments(c, DescentGradient(c.descent, lanes.Load(gradients), weight), mean, square);
    lanes.Store(mean, means);
    lanes.Store(square, squares);
    if (peak_squares != nullptr) {
      square = hn::Max(square, lanes.Load(peak_squares));
      lanes.Store(square, peak_squares);
    }
    lanes.Store(AdamWeight(c, weight, mean, square), weights);
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(Sgd);
HWY_EXPORT(Adam);

template <typename Settings, typename Loop>
KernelOrError UpdateKernel(const KernelSetup& setup, Settings settings, Loop loop) {
  return ParallelKernel(setup, {setup.inputs[0].elements()},
                        [=](const KernelArgs& args, Range range) {
                          CHECK_EQ(args.inputs[0], args.outputs[0]) << "an optimizer runs in place";
                          loop(settings.At(*args.in<StepScalars>(2)), args, range);
                        });
}

}  // namespace

void RegisterOptimizers(Registry& registry) {
  AddKernel(registry, "sgd", [](const KernelSetup& setup) {
    return UpdateKernel(setup, SgdSettings(setup.attrs), HWY_DYNAMIC_POINTER(Sgd));
  });
  using enum AdamSettings::Decay;
  for (const auto decay : {kCoupled, kDecoupled}) {
    AddKernel(registry, decay == kCoupled ? "adam" : "adamw", [decay](const KernelSetup& setup) {
      return UpdateKernel(setup, AdamSettings(setup.attrs, decay), HWY_DYNAMIC_POINTER(Adam));
    });
  }
}

}  // namespace lockstep::cpu
#endif
