#include "ops/optimizers.h"

#include <xmmintrin.h>

#include <mutex>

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

// Loads and stores the state, and takes the checksums of the very bits that pass through.
class CheckedAccess {
 public:
  HWY_INLINE explicit CheckedAccess(int64_t first_word)
      : factors_(SplatWord(2) * hn::Iota(kWords, static_cast<uint32_t>(first_word)) +
                 SplatWord(1)) {}

  template <typename Run>
  HWY_INLINE Real Load(Run lanes, const float* array) {
    const Real values = lanes.Load(array);
    read_here_ += hn::BitCast(kWords, values);
    return values;
  }
  template <typename Run>
  HWY_INLINE void Store(Run lanes, Real values, float* array) {
    lanes.Store(values, array);
    written_here_ += hn::BitCast(kWords, lanes.Padded(values, Splat(0)));
  }
  // Moves on to the next vector of every array. The arrays share their factors.
  HWY_INLINE void Advance() {
    read_ += read_here_ * factors_;
    written_ += written_here_ * factors_;
    read_here_ = written_here_ = SplatWord(0);
    factors_ += SplatWord(2 * kLanes);
  }
  HWY_INLINE UpdateChecksums checksums() const {
    return {hn::ReduceSum(kWords, read_), hn::ReduceSum(kWords, written_)};
  }

 private:
  Word factors_;
  Word read_here_ = SplatWord(0);
  Word written_here_ = SplatWord(0);
  Word read_ = SplatWord(0);
  Word written_ = SplatWord(0);
};

// Sgd and Adam update their outputs in place. The coefficients are passed by value so that the
// compiler can keep them in registers.
HWY_FLATTEN UpdateChecksums Sgd(SgdCoefficients c, const KernelArgs& args, Range range,
                                int64_t first_word) {
  const FlushDenormals flush;
  const float* gradients = args.in(1);
  float* weights = args.out(0);
  float* velocities = args.inputs.size() > 3 ? args.out(1) : nullptr;
  CheckedAccess state(first_word + range.begin);
  ForEachVector(range, [=, &state](auto lanes) HWY_ATTR {
    const Real weight = state.Load(lanes, weights);
    Real direction = DescentGradient(c.descent, lanes.Load(gradients), weight);
    if (velocities != nullptr) {
      Real velocity = state.Load(lanes, velocities);
      direction = SgdMomentum(c, direction, velocity);
      state.Store(lanes, velocity, velocities);
    }
    state.Store(lanes, weight - Splat(c.lr) * direction, weights);
    state.Advance();
  });
  return state.checksums();
}

HWY_FLATTEN UpdateChecksums Adam(AdamCoefficients c, const KernelArgs& args, Range range,
                                 int64_t first_word) {
  const FlushDenormals flush;
  const float* gradients = args.in(1);
  float* weights = args.out(0);
  float* means = args.out(1);
  float* squares = args.out(2);
  float* peak_squares = args.inputs.size() > 5 ? args.out(3) : nullptr;
  CheckedAccess state(first_word + range.begin);
  ForEachVector(range, [=, &state](auto lanes) HWY_ATTR {
    FetchAhead(gradients + lanes.at);
    FetchAhead(weights + lanes.at);
    FetchAhead(means + lanes.at);
    FetchAhead(squares + lanes.at);
    const Real weight = state.Load(lanes, weights);
    Real mean = state.Load(lanes, means);
    Real square = state.Load(lanes, squares);
    AdamMoments(c, DescentGradient(c.descent, lanes.Load(gradients), weight), mean, square);
    state.Store(lanes, mean, means);
    state.Store(lanes, square, squares);
    if (peak_squares != nullptr) {
      square = hn::Max(square, state.Load(lanes, peak_squares));
      state.Store(lanes, square, peak_squares);
    }
    state.Store(lanes, AdamWeight(c, weight, mean, square), weights);
    state.Advance();
  });
  return state.checksums();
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
  struct Total {
    std::mutex mutex;
    UpdateChecksums checksums;
  };
  const auto total = std::make_shared<Total>();
  const bool reports = setup.attrs.Has("first");
  const int64_t first_word = reports ? setup.attrs.GetInt("first") : 0;
  return ParallelKernel(
      setup, {setup.inputs[0].elements()},
      [=](const KernelArgs& args, Range range) {
        CHECK_EQ(args.inputs[0], args.outputs[0]) << "an optimizer runs in place";
        const UpdateChecksums own =
            loop(settings.At(*args.in<StepScalars>(2)), args, range, first_word);
        const std::lock_guard lock(total->mutex);
        total->checksums = total->checksums + own;
      },
      [=](const KernelArgs& args) {
        const UpdateChecksums all = std::exchange(total->checksums, {});
        if (reports) *args.out<UpdateChecksums>(args.outputs.size() - 1) = all;
      });
}

}  // namespace

void RegisterOptimizers(Registry& registry) {
  for (const std::string suffix : {"", kWithChecksums}) {
    AddKernel(registry, "sgd" + suffix, [](const KernelSetup& setup) {
      return UpdateKernel(setup, SgdSettings(setup.attrs), HWY_DYNAMIC_POINTER(Sgd));
    });
    using enum AdamSettings::Decay;
    for (const auto decay : {kCoupled, kDecoupled}) {
      AddKernel(registry, (decay == kCoupled ? "adam" : "adamw") + suffix,
                [decay](const KernelSetup& setup) {
                  return UpdateKernel(setup, AdamSettings(setup.attrs, decay),
                                      HWY_DYNAMIC_POINTER(Adam));
                });
    }
  }
}

}  // namespace lockstep::cpu
#endif
