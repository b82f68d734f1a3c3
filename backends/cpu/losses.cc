// Each row's totals are computed separately and then added in order, so the result does not depend
// on the thread count. The gradient, if wanted, may be the same memory as the predictions.

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels.h"
#include "core/model/loss_totals.h"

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

LossTotals CrossEntropyRow(const float* logits, int64_t classes, int64_t target, double smoothing,
                           float* gradient) {
  const Range all = {0, classes};
  const Real lowest = Splat(-std::numeric_limits<float>::infinity());
  Real peaks = lowest;
  ForEachVector(all, [&](auto lanes) HWY_ATTR {
    peaks = hn::Max(peaks, lanes.Padded(lanes.Load(logits), lowest));
  });
  const float peak = hn::ReduceMax(kReals, peaks);
  Total exponentials;
  Total shifted;
  ForEachVector(all, [&](auto lanes) HWY_ATTR {
    const Real x = lanes.Load(logits) - Splat(peak);
    exponentials.Add(lanes.Padded(Exp(x), Splat(0)));
    shifted.Add(lanes.Padded(x, Splat(0)));
  });
  const double spread = smoothing / static_cast<double>(classes);
  const bool is_first_peak = std::find(logits, logits + target + 1, peak) == logits + target;
  const LossTotals totals = {.targets = 1,
                             .loss = std::log(exponentials.value()) - spread * shifted.value() -
                                     (1 - smoothing) * (static_cast<double>(logits[target]) - peak),
                             .correct = is_first_peak ? 1.0 : 0.0};
  if (gradient == nullptr) return totals;
  const Real scale = Splat(static_cast<float>(1 / exponentials.value()));
  ForEachVector(all, [&](auto lanes) HWY_ATTR {
    lanes.Store(Exp(lanes.Load(logits) - Splat(peak)) * scale - Splat(static_cast<float>(spread)),
                gradient);
  });
  gradient[target] -= static_cast<float>(1 - smoothing);
  return totals;
}

LossTotals SquaredErrorRow(const float* predictions, const float* targets, int64_t count,
                           float* gradient) {
  Total squares;
  Total distances;
  ForEachVector({0, count}, [&](auto lanes) HWY_ATTR {
    const Real error = lanes.Load(predictions) - lanes.Load(targets);
    squares.Add(error * error);
    distances.Add(Abs(error));
    if (gradient != nullptr) lanes.Store(error + error, gradient);
  });
  return {.targets = static_cast<double>(count),
          .loss = squares.value(),
          .absolute_error = distances.value()};
}

LossTotals BinaryCrossEntropyRow(const float* logits, const float* targets, int64_t count,
                                 float* gradient) {
  Total losses;
  Total hits;
  ForEachVector({0, count}, [&](auto lanes) HWY_ATTR {
    const Real x = lanes.Load(logits);
    const Real target = lanes.Load(targets);
    const Real loss = Relu(x) - x * target + hn::Log1p(kReals, Exp(Splat(0) - Abs(x)));
    const auto missed = hn::Xor(x > Splat(0), target > Splat(0.5F));
    losses.Add(lanes.Padded(loss, Splat(0)));
    hits.Add(lanes.Padded(hn::IfThenZeroElse(missed, Splat(1)), Splat(0)));
    if (gradient != nullptr) lanes.Store(Sigmoid(x) - target, gradient);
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
HWY_EXPORT(BinaryCrossEntropyRow);

// `score(args, row, gradient)` returns the totals of one row of the predictions' last axis, and
// writes the row's gradient unless that pointer is null.
template <typename Score>
KernelOrError LossKernel(const KernelSetup& setup, Score score) {
  const TensorSpec& predictions = setup.inputs[0];
  const auto samples = static_cast<double>(predictions.shape.front());
  const int64_t width = predictions.shape.back();
  const int64_t rows = predictions.elements() / width;
  const bool has_gradient = setup.attrs.GetBool("gradient");
  return ParallelKernel(
      setup, {rows, width, rows * sizeof(LossTotals)},
      [=](const KernelArgs& args, Range range) {
        for (int64_t row = range.begin; row < range.end; ++row) {
          static_cast<LossTotals*>(args.scratch)[row] =
              score(args, row, has_gradient ? args.out(0) + row * width : nullptr);
        }
      },
      [=](const KernelArgs& args) {
        LossTotals sum = {.samples = samples};
        for (const LossTotals& row : std::span(static_cast<LossTotals*>(args.scratch), rows)) {
          sum.targets += row.targets;
          sum.loss += row.loss;
          sum.correct += row.correct;
          sum.absolute_error += row.absolute_error;
        }
        *args.out<LossTotals>(has_gradient ? 1 : 0) = sum;
      });
}

KernelOrError PrepareCrossEntropy(const KernelSetup& setup) {
  const int64_t classes = setup.inputs[0].shape.back();
  const int64_t ignored = setup.attrs.GetInt("ignore_index");
  const double smoothing = setup.attrs.GetFloat("label_smoothing");
  return LossKernel(setup, [=](const KernelArgs& args, int64_t row, float* gradient) {
    const int64_t target = args.in<int32_t>(1)[row];
    if (target == ignored) {
      if (gradient != nullptr) std::fill_n(gradient, classes, 0.0F);
      return LossTotals();
    }
    CHECK(target >= 0 && target < classes)
        << "label " << target << " is out of range; did the data change?";
    return HWY_DYNAMIC_DISPATCH(CrossEntropyRow)(args.in(0) + row * classes, classes, target,
                                                 smoothing, gradient);
  });
}

KernelOrError PointwiseKernel(const KernelSetup& setup,
                              LossTotals (*score)(const float*, const float*, int64_t, float*)) {
  const int64_t width = setup.inputs[0].shape.back();
  return LossKernel(setup, [=](const KernelArgs& args, int64_t row, float* gradient) {
    return score(args.in(0) + row * width, args.in(1) + row * width, width, gradient);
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
  AddKernel(registry, "cross_entropy", PrepareCrossEntropy);
  AddKernel(registry, "mse", [](const KernelSetup& setup) {
    return PointwiseKernel(setup, HWY_DYNAMIC_POINTER(SquaredErrorRow));
  });
  AddKernel(registry, "bce_with_logits", [](const KernelSetup& setup) {
    return PointwiseKernel(setup, HWY_DYNAMIC_POINTER(BinaryCrossEntropyRow));
  });
}

}  // namespace lockstep::cpu
#endif
