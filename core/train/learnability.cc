#include "core/train/learnability.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

std::string DescribeRange(const Bounds& range) {
  if (std::isinf(range.max)) return absl::StrFormat("of at least %g", range.min);
  if (std::isinf(range.min)) return absl::StrFormat("of at most %g", range.max);
  return absl::StrFormat("from %g to %g", range.min, range.max);
}

// Whether the targets lie so far outside `range` that the best model would leave a good part of
// their variance unexplained. A few strays, as from noise, do not. It reads at most about a million
// values, from samples that are spread evenly over the data.
absl::StatusOr<bool> AreOutOfReach(const Column& targets, const Bounds& range) {
  constexpr double kMostUnexplained = 0.05;
  constexpr int64_t kMostValues = 1 << 20;
  const int64_t samples = targets.shape().front();
  const int64_t width = targets.sample_elements();
  const int64_t count = std::min(samples, std::max<int64_t>(kMostValues / width, 16));
  std::vector<float> values(width);
  Floats means(width);
  double squared_deviations = 0;
  double squared_gaps = 0;
  for (int64_t n = 0; n < count; ++n) {
    const int64_t sample = EvenShare(samples, count, n).begin;
    LS_TRY(targets.Read(sample, {0, width}, DType::kF32, values.data()));
    for (int64_t i = 0; i < width; ++i) {
      const double value = values[i];
      const double from_mean = value - means[i];  // Welford's method.
      means[i] += from_mean / static_cast<double>(n + 1);
      squared_deviations += from_mean * (value - means[i]);
      squared_gaps += std::pow(value - std::clamp(value, range.min, range.max), 2);
    }
  }
  return squared_gaps > kMostUnexplained * squared_deviations;
}

// The end of a message about steps that have no learning rate.
std::string HowToKeepLearning(const JobPlan& plan) {
  if (plan.job().schedule.decay == Schedule::Decay::kStep)
    return "raise schedule.step_size, which counts steps, or set schedule.min_lr above 0";
  return absl::StrCat("set schedule.total_steps to ", plan.total_steps(),
                      ", or schedule.min_lr above 0");
}

std::optional<int64_t> FirstIdleStepOf(const JobPlan& plan) {
  return plan.job().schedule.FirstIdleStep(plan.total_steps());
}

Strings RateWarnings(const JobPlan& plan) {
  const Schedule& schedule = plan.job().schedule;
  const double lr = plan.commit().lr;
  const int64_t steps = plan.total_steps();
  const Floats& group_lrs = plan.commit().group_lrs;
  if (lr == 0 && std::ranges::count(group_lrs, 0) == std::ssize(group_lrs))
    return {"optimizer.lr is 0, so no parameter will change"};
  if (schedule.warmup_steps > steps) {
    return {absl::StrFormat(
        "the warm-up of %s is longer than the run's %s, so the learning rate reaches only %g of "
        "its %g; lower schedule.warmup_steps",
        Plural(schedule.warmup_steps, "step"), FormatCount(steps),
        schedule.RateAt(steps, lr, steps), lr)};
  }
  const std::optional<int64_t> idle = FirstIdleStepOf(plan);
  if (!idle) return {};
  return {absl::StrCat("the schedule's learning rate has fallen to 0 by step ", *idle, " of ",
                       steps, ", so the rest learn nothing; ", HowToKeepLearning(plan))};
}

std::string DescribeLimit(const OutputLimits& limits) {
  return absl::StrCat(limits.bounded_by, " gives only values ", DescribeRange(limits.range));
}

bool AppliesSoftmax(const Model& model) { return model.target_rule.dtype == DType::kI32; }

// Returns the log of the best odds that the model can give each answer against another. A softmax
// sees only the differences between logits, and a sigmoid needs logits on both sides of 0.
double MostLogOdds(const Model& model) {
  const Bounds& range = model.output_limits.range;
  return AppliesSoftmax(model) ? range.max - range.min : std::min(-range.min, range.max);
}

std::string DescribeBoundedLogits(const JobPlan& plan) {
  return absl::StrCat(DescribeLimit(plan.model().output_limits), ", but ", plan.job().loss.type,
                      " takes logits and applies the ",
                      AppliesSoftmax(plan.model()) ? "softmax" : "sigmoid", " itself");
}

}  // namespace

absl::Status CheckModelCanLearn(const JobPlan& plan) {
  const Model& model = plan.model();
  const OutputLimits& limits = model.output_limits;
  if (!limits.ignores_input.empty()) return Invalid(limits.ignores_input);
  if (limits.bounded_by.empty()) return absl::OkStatus();
  // With odds of e to 1, as from a last tanh, a model still learns to tell its classes apart.
  if (model.takes_logits && MostLogOdds(model) < 1)
    return Invalid(DescribeBoundedLogits(plan), "; remove that layer");
  if (model.task != Task::kRegression || model.num_tallies == 0) return absl::OkStatus();
  const Column& targets = *plan.data(Mode::kTraining)->targets;
  LS_TRY_ASSIGN(const bool are_out_of_reach, AreOutOfReach(targets, limits.range));
  if (!are_out_of_reach) return absl::OkStatus();
  const bool are_normalized = plan.data().record.target_normalization.has_value();
  return Invalid(DescribeLimit(limits), ", which cannot reach the targets in ", targets.source(),
                 are_normalized ? " once normalize_targets has scaled them" : "",
                 "; remove that layer");
}

absl::Status CheckNewRunCanLearn(const JobPlan& plan) {
  return plan.job().start.steps == 0 ? CheckModelCanLearn(plan) : absl::OkStatus();
}

absl::Status CheckRateIsLeft(const JobPlan& plan) {
  const int64_t next = plan.job().start.steps + 1;
  const std::optional<int64_t> idle = FirstIdleStepOf(plan);
  if (!idle || *idle > next || next > plan.total_steps()) return absl::OkStatus();
  return At(
      plan.job().schedule.origin,
      Invalid("the schedule's learning rate has fallen to 0 by step ", *idle, ", so steps ", next,
              " to ", plan.total_steps(), " would learn nothing; ", HowToKeepLearning(plan)));
}

std::optional<std::string> DescribeRateJump(const JobPlan& plan, int64_t earlier_span) {
  const Schedule& schedule = plan.job().schedule;
  const int64_t next = plan.job().start.steps + 1;
  const int64_t steps = plan.total_steps();
  Schedule earlier = schedule;
  earlier.total_steps = earlier_span;
  const bool has_span =
      schedule.decay == Schedule::Decay::kLinear || schedule.decay == Schedule::Decay::kCosine;
  if (plan.schedule_steps() == earlier_span || next > steps) return std::nullopt;
  const double lr = plan.commit().lr;
  // Any other schedule depends on its span only through warmup_ratio.
  if (!has_span && schedule.RateAt(next, lr, steps) == earlier.RateAt(next, lr, steps))
    return std::nullopt;
  std::string note = absl::StrFormat(
      "the schedule now spans %s rather than %s, so step %d has the learning rate %g rather than "
      "%g",
      Plural(plan.schedule_steps(), "step"), FormatCount(earlier_span), next,
      schedule.RateAt(next, lr, steps), earlier.RateAt(next, lr, steps));
  // The old curve is worth keeping only if it has a rate for every step.
  if (has_span && !earlier.FirstIdleStep(steps)) {
    absl::StrAppend(&note, "; set schedule.total_steps to ", earlier_span,
                    " to keep the old curve");
  }
  return note;
}

Strings LearningWarnings(const JobPlan& plan) {
  Strings notes = RateWarnings(plan);
  if (plan.model().takes_logits && std::isfinite(MostLogOdds(plan.model()))) {
    notes.push_back(DescribeBoundedLogits(plan) +
                    ", so the model can never be sure of a class; leave that layer out");
  }
  if (const std::optional<AverageSpec>& ema = plan.job().train.ema; ema && !ema->warms_up) {
    const double left = std::pow(ema->decay, plan.total_steps() - 1);
    if (left > 0.05) {
      notes.push_back(absl::StrFormat(
          "the weights of step 1 will make up %.0f%% of the final average; lower train.ema_decay, "
          "or remove train.ema_warmup",
          100 * left));
    }
  }
  return notes;
}

}  // namespace lockstep
