// Each row's totals are computed separately and then added in order, so the result does not depend
// on the thread count. The gradient, if wanted, may be the same memory as the predictions.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "core/model/loss_totals.h"
#include "ops/chunked_head.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/losses.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// Adds vectors up in float64, as a row may be long.
class Total {
 public:
  HWY_INLINE Total() : sum_(hn::Zero(kDoubles)) {}
  HWY_INLINE void Add(Real x) {
    sum_ = sum_ + (hn::PromoteLowerTo(kDoubles, x) + hn::PromoteUpperTo(kDoubles, x));
  }
  HWY_INLINE double value() const { return hn::ReduceSum(kDoubles, sum_); }

 private:
  static constexpr hn::ScalableTag<double> kDoubles{};
  hn::Vec<hn::ScalableTag<double>> sum_;
};

// Several maxima are kept, because each step of one waits for the step before.
template <typename Logit>
HWY_INLINE float PeakOf(const Logit* logits, int64_t classes) {
  constexpr int kChains = 4;
  const Real lowest = Splat(-std::numeric_limits<float>::infinity());
  Reals<kChains> peaks;
  Unroll<kChains>([&](int i) HWY_ATTR { peaks[i] = lowest; });
  int64_t at = 0;
  for (; at + kChains * kLanes <= classes; at += kChains * kLanes) {
    Unroll<kChains>([&](int i) HWY_ATTR {
      peaks[i] = hn::Max(peaks[i], Lanes<true>{at + i * kLanes, kLanes}.Load(logits));
    });
  }
  ForEachVector({at, classes}, [&](auto lanes) HWY_ATTR {
    peaks[0] = hn::Max(peaks[0], lanes.Padded(lanes.Load(logits), lowest));
  });
  Unroll<kChains>([&](int i) HWY_ATTR { peaks[0] = hn::Max(peaks[0], peaks[i]); });
  return hn::ReduceMax(kReals, peaks[0]);
}

// Each exponential is computed once, and kept in `spare`, which has room for a row. `weights` is
// null, or has each class's weight and then their mean.
template <typename Logit>
HWY_FLATTEN LossTotals ScoreRow(const Logit* logits, int64_t classes, int64_t target,
                                double smoothing, const float* weights, FloatPtr gradient,
                                float* spare) {
  const Range all = {0, classes};
  const auto weighted = [&](auto lanes, Real x)
                            HWY_ATTR { return weights != nullptr ? x * lanes.Load(weights) : x; };
  const float peak = PeakOf(logits, classes);
  Total exponentials;
  Total shifted;
  ForEachVector(all, [&](auto lanes) HWY_ATTR {
    // The next row, whose peak is needed first, arrives while this loop computes.
    __builtin_prefetch(logits + classes + lanes.at, /*rw=*/0, /*locality=*/2);
    const Real x = lanes.Load(logits) - Splat(peak);
    const Real exponential = Exp(x);
    lanes.Store(exponential, spare);
    exponentials.Add(lanes.Padded(exponential, Splat(0)));
    if (smoothing > 0) shifted.Add(lanes.Padded(weighted(lanes, x), Splat(0)));
  });
  const double spread = smoothing / static_cast<double>(classes);
  const float chosen = ConstFloatPtr(logits).Get(target);
  const bool is_first_peak = chosen == peak && PeakOf(logits, target) < peak;
  // The weighted and smoothed target puts `own` and `spread` on its class, and `mass` on all.
  const double weight = weights != nullptr ? weights[target] : 1;
  const double own = (1 - smoothing) * weight;
  const double mass = weights != nullptr ? own + smoothing * weights[classes] : 1;
  const LossTotals totals = {.targets = 1,
                             .loss = mass * std::log(exponentials.value()) -
                                     spread * shifted.value() -
                                     own * (static_cast<double>(chosen) - peak),
                             .correct = is_first_peak ? 1.0 : 0.0,
                             .weight = weights != nullptr ? weight : 0};
  if (!gradient) return totals;
  const auto scale = static_cast<float>(mass / exponentials.value());
  const auto floor = static_cast<float>(spread);
  ForEachVector(all, [&](auto lanes) HWY_ATTR {
    lanes.Store(lanes.Load(spare) * Splat(scale) - weighted(lanes, Splat(floor)), gradient);
  });
  gradient.Set(target, static_cast<float>(mass * spare[target] / exponentials.value() -
                                          spread * weight - own));
  return totals;
}

LossTotals CrossEntropyRow(ConstFloatPtr logits, int64_t classes, int64_t target, double smoothing,
                           const float* weights, FloatPtr gradient, float* spare) {
  return logits.is_bf16()
             ? ScoreRow(logits.bf16(), classes, target, smoothing, weights, gradient, spare)
             : ScoreRow(logits.f32(), classes, target, smoothing, weights, gradient, spare);
}

// `score(error, slope)` returns the loss of an error, and sets its derivative.
template <typename Score>
HWY_INLINE LossTotals ErrorRow(const float* predictions, const float* targets, int64_t count,
                               float* gradient, Score score) {
  Total losses;
  Total distances;
  ForEachVector({0, count}, [&](auto lanes) HWY_ATTR {
    const Real error = lanes.Load(predictions) - lanes.Load(targets);
    Real slope = Splat(0);
    losses.Add(score(error, slope));
    distances.Add(Abs(error));
    if (gradient != nullptr) lanes.Store(slope, gradient);
  });
  return {.targets = static_cast<double>(count),
          .loss = losses.value(),
          .absolute_error = distances.value()};
}

// The pointwise rows share a signature, in which `settings` has what a loss needs of its own.
LossTotals SquaredErrorRow(const float* predictions, const float* targets, int64_t count,
                           const float* /*settings*/, float* gradient) {
  return ErrorRow(predictions, targets, count, gradient, [](Real error, Real& slope) HWY_ATTR {
    slope = error + error;
    return error * error;
  });
}

LossTotals AbsoluteErrorRow(const float* predictions, const float* targets, int64_t count,
                            const float* /*settings*/, float* gradient) {
  return ErrorRow(predictions, targets, count, gradient, [](Real error, Real& slope) HWY_ATTR {
    slope = hn::IfThenZeroElse(error == Splat(0), hn::CopySign(Splat(1), error));
    return Abs(error);
  });
}

LossTotals HuberRow(const float* predictions, const float* targets, int64_t count,
                    const float* delta, float* gradient) {
  return ErrorRow(predictions, targets, count, gradient, [&](Real error, Real& slope) HWY_ATTR {
    slope = hn::Min(hn::Max(error, Splat(-*delta)), Splat(*delta));
    return slope * (error - Splat(0.5F) * slope);
  });
}

// `pos_weights` is null, or has one for each element.
LossTotals BinaryCrossEntropyRow(const float* logits, const float* targets, int64_t count,
                                 const float* pos_weights, float* gradient) {
  Total losses;
  Total hits;
  ForEachVector({0, count}, [&](auto lanes) HWY_ATTR {
    const Real x = lanes.Load(logits);
    const Real target = lanes.Load(targets);
    const Real tail = hn::Log1p(kReals, Exp(Splat(0) - Abs(x)));
    Real loss = Relu(x) - x * target + tail;
    Real slope = Sigmoid(x) - target;
    if (pos_weights != nullptr) {
      const Real yes = lanes.Load(pos_weights) * target;
      const Real no = Splat(1) - target;
      loss = yes * (Relu(Splat(0) - x) + tail) + no * (Relu(x) + tail);
      slope = no * Sigmoid(x) - yes * Sigmoid(Splat(0) - x);
    }
    const auto missed = hn::Xor(x > Splat(0), target > Splat(0.5F));
    losses.Add(lanes.Padded(loss, Splat(0)));
    hits.Add(lanes.Padded(hn::IfThenZeroElse(missed, Splat(1)), Splat(0)));
    if (gradient != nullptr) lanes.Store(slope, gradient);
  });
  return {.targets = static_cast<double>(count), .loss = losses.value(), .correct = hits.value()};
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(CrossEntropyRow);
HWY_EXPORT(SquaredErrorRow);
HWY_EXPORT(AbsoluteErrorRow);
HWY_EXPORT(HuberRow);
HWY_EXPORT(BinaryCrossEntropyRow);

// `score(args, row, gradient, spare)` returns the totals of one row of the predictions' last axis,
// and writes the row's gradient unless that pointer is null. `spare` has `spare_floats` floats.
template <typename Score>
KernelOrError LossKernel(const KernelSetup& setup, int64_t spare_floats, const Score& score) {
  const TensorSpec& predictions = setup.inputs[0];
  const auto samples = static_cast<double>(predictions.shape.front());
  const int64_t width = predictions.shape.back();
  const int64_t rows = predictions.elements() / width;
  const bool has_gradient = setup.attrs.GetBool("gradient");
  const int64_t team = TeamSize(setup, {rows, width});
  const auto spare_at = [=](int64_t part) {
    return AlignUp(rows * sizeof(LossTotals)) + part * AlignUp(spare_floats * sizeof(float));
  };
  return ParallelKernel(
      setup, {team, DivideRoundingUp(rows * width, team), spare_at(team)},
      [=](const KernelArgs& args, Range parts) {
        auto* const spare =
            reinterpret_cast<float*>(static_cast<char*>(args.scratch) + spare_at(parts.begin));
        const int64_t end = EvenShare(rows, team, parts.end - 1).end;
        for (int64_t row = EvenShare(rows, team, parts.begin).begin; row < end; ++row) {
          static_cast<LossTotals*>(args.scratch)[row] =
              score(args, row, has_gradient ? args.floats_out(0) + row * width : FloatPtr(), spare);
        }
      },
      [=](const KernelArgs& args) {
        LossTotals sum = {.samples = samples};
        for (const LossTotals& row : std::span(static_cast<LossTotals*>(args.scratch), rows)) {
          sum.targets += row.targets;
          sum.loss += row.loss;
          sum.correct += row.correct;
          sum.absolute_error += row.absolute_error;
          sum.weight += row.weight;
        }
        *args.out<LossTotals>(has_gradient ? 1 : 0) = sum;
      });
}

KernelOrError PrepareCrossEntropy(const KernelSetup& setup) {
  const int64_t classes = setup.inputs[0].shape.back();
  const int64_t ignored = setup.attrs.GetInt("ignore_index");
  const double smoothing = setup.attrs.GetFloat("label_smoothing");
  std::vector<float> weights;
  if (setup.attrs.Has("weight")) {
    const Floats& given = setup.attrs.GetFloats("weight");
    weights.assign(given.begin(), given.end());
    weights.push_back(static_cast<float>(std::reduce(given.begin(), given.end()) / classes));
  }
  return LossKernel(setup, classes,
                    [=](const KernelArgs& args, int64_t row, FloatPtr gradient, float* spare) {
                      const int64_t target = args.in<int32_t>(1)[row];
                      if (target == ignored) {
                        if (gradient)
                          std::fill(static_cast<char*>(gradient.data()),
                                    static_cast<char*>((gradient + classes).data()), 0);
                        return LossTotals();
                      }
                      CHECK(target >= 0 && target < classes)
                          << "label " << target << " is out of range; did the data change?";
                      return HWY_DYNAMIC_DISPATCH(CrossEntropyRow)(
                          args.floats_in(0) + row * classes, classes, target, smoothing,
                          weights.empty() ? nullptr : weights.data(), gradient, spare);
                    });
}

using PointwiseRow = LossTotals (*)(const float*, const float*, int64_t, const float*, float*);

KernelOrError PointwiseKernel(const KernelSetup& setup, PointwiseRow score,
                              const std::vector<float>& settings = {}) {
  const int64_t width = setup.inputs[0].shape.back();
  return LossKernel(setup, 0, [=](const KernelArgs& args, int64_t row, FloatPtr gradient, float*) {
    return score(args.in(0) + row * width, args.in(1) + row * width, width,
                 settings.empty() ? nullptr : settings.data(), gradient.f32());
  });
}

KernelOrError PrepareBinaryCrossEntropy(const KernelSetup& setup) {
  std::vector<float> weights;
  if (setup.attrs.Has("pos_weight")) {
    const Floats& given = setup.attrs.GetFloats("pos_weight");
    const int64_t run = setup.attrs.GetInt("pos_weight_run");
    weights.resize(setup.inputs[0].shape.back());
    for (int64_t i = 0; i < std::ssize(weights); ++i)
      weights[i] = static_cast<float>(given[i / run % std::ssize(given)]);
  }
  return PointwiseKernel(setup, HWY_DYNAMIC_POINTER(BinaryCrossEntropyRow), weights);
}

KernelOrError PrepareSumOfLosses(const KernelSetup& setup) {
  return LossKernel(setup, 0, [](const KernelArgs& args, int64_t row, FloatPtr gradient, float*) {
    const LossTotals totals = {.targets = 1, .loss = args.in(0)[row]};
    if (gradient) gradient.Set(0, 1);
    return totals;
  });
}

KernelOrError PrepareClassTallies(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[1].elements();
  const int64_t classes = setup.inputs[0].shape.back();
  const int64_t ignored = setup.attrs.GetInt("ignore_index");
  return ParallelKernel(
      setup, {rows, classes, rows * sizeof(int64_t)},
      [=](const KernelArgs& args, Range range) {
        for (int64_t row = range.begin; row < range.end; ++row) {
          const float* logits = args.in(0) + row * classes;
          static_cast<int64_t*>(args.scratch)[row] =
              std::max_element(logits, logits + classes) - logits;
        }
      },
      [=](const KernelArgs& args) {
        auto* tallies = args.out<Tally>(0);
        std::fill_n(tallies, classes, Tally());
        for (int64_t row = 0; row < rows; ++row) {
          const int64_t target = args.in<int32_t>(1)[row];
          if (target == ignored || target < 0 || target >= classes) continue;
          ++tallies[target].occurrences;
          ++tallies[static_cast<int64_t*>(args.scratch)[row]].predictions;
        }
      });
}

KernelOrError PrepareColumnTallies(const KernelSetup& setup) {
  const int64_t samples = setup.inputs[0].shape[0];
  const int64_t columns = setup.inputs[0].shape[1];
  const int64_t positions = setup.inputs[0].shape[2];
  return ParallelKernel(setup, {columns, samples * positions},
                        [=](const KernelArgs& args, Range range) {
                          auto* tallies = args.out<Tally>(0);
                          std::fill(tallies + range.begin, tallies + range.end, Tally());
                          for (int64_t sample = 0; sample < samples; ++sample) {
                            for (int64_t column = range.begin; column < range.end; ++column) {
                              Tally tally = tallies[column];
                              const int64_t first = (sample * columns + column) * positions;
                              for (int64_t i = first; i < first + positions; ++i) {
                                const float error = args.in(0)[i] - args.in(1)[i];
                                tally.occurrences += args.in(1)[i] > 0.5F ? 1 : 0;
                                tally.predictions += args.in(0)[i] > 0 ? 1 : 0;
                                tally.absolute_error += std::abs(error);
                                tally.squared_error += error * error;
                              }
                              tallies[column] = tally;
                            }
                          }
                        });
}

}  // namespace

void RegisterLosses(Registry& registry) {
  AddKernel(registry, "tally_classes", PrepareClassTallies);
  AddKernel(registry, "tally_columns", PrepareColumnTallies);
  AddKernel(registry, "cross_entropy", PrepareCrossEntropy, KernelTypes::kMixed);
  RegisterChunkedHead(registry, kDeviceKind, {.rows = 512});
  AddKernel(registry, "mse", [](const KernelSetup& setup) {
    return PointwiseKernel(setup, HWY_DYNAMIC_POINTER(SquaredErrorRow));
  });
  AddKernel(registry, "l1", [](const KernelSetup& setup) {
    return PointwiseKernel(setup, HWY_DYNAMIC_POINTER(AbsoluteErrorRow));
  });
  AddKernel(registry, "huber", [](const KernelSetup& setup) {
    return PointwiseKernel(setup, HWY_DYNAMIC_POINTER(HuberRow),
                           {static_cast<float>(setup.attrs.GetFloat("delta"))});
  });
  AddKernel(registry, "bce_with_logits", PrepareBinaryCrossEntropy);
  AddKernel(registry, "sum_losses", PrepareSumOfLosses);
}

}  // namespace lockstep::cpu
#endif
