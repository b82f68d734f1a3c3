#include "core/train/metrics.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

// A larger head goes in chunks, and a matrix that nobody asked for must not prevent that.
constexpr int64_t kMostClassesForConfusion = 2000;
// The AUC counts pairs of targets in 64 bits.
constexpr int64_t kMostTargetsForAuc = 4'000'000'000;

struct MetricUse {
  std::string metric;
  std::string key;
  std::string origin;
};

// A plan that only evaluates has no use for the rules of training.
std::vector<MetricUse> UsesOfMetrics(const Job& job, Mode mode) {
  std::vector<MetricUse> uses;
  uses.reserve(job.train.metrics.size() + 2);
  for (const std::string& metric : job.train.metrics)
    uses.push_back({metric, "train.metrics", job.train.origin});
  if (mode == Mode::kEvaluation) return uses;
  if (const auto& rule = job.train.early_stopping)
    uses.push_back({rule->metric, "train.early_stopping", rule->origin});
  if (const auto& rule = job.checkpoint.best)
    uses.push_back({rule->metric, "checkpoint.best", rule->origin});
  return uses;
}

bool ChoosesClass(const Model& model) { return model.target_rule.dtype == DType::kI32; }

bool HasClassScores(const Model& model) {
  return model.task == Task::kClassification && model.num_tallies > 0;
}

// In [N, A, B], the labels could be either axis, unless the model's one channel shows a mask.
bool HasUnclearLabels(const JobPlan& plan) {
  const Shape& shape = plan.data(Mode::kEvaluation)->targets->shape();
  return !ChoosesClass(plan.model()) && shape.size() == 3 && plan.model().num_tallies > 1 &&
         shape[2] > 1;
}

Strings MetricsOfTask(const JobPlan& plan) {
  const Model& model = plan.model();
  Strings metrics = {"loss"};
  if (model.task == Task::kClassification) metrics.emplace_back("accuracy");
  if (ReportsErrors(plan)) metrics.insert(metrics.end(), {"mae", "rmse"});
  if (!HasClassScores(model) || HasUnclearLabels(plan)) return metrics;
  metrics.insert(metrics.end(), {"f1", "auc"});
  if (ChoosesClass(model) && model.num_tallies > 5) metrics.emplace_back("top5");
  return metrics;
}

std::string WhyThereIsNo(const JobPlan& plan, const std::string& metric) {
  const Model& model = plan.model();
  const bool is_of_scores = metric == "f1" || metric == "auc" || metric == "top5";
  if (is_of_scores && model.task == Task::kClassification && ChoosesClass(model)) {
    if (model.num_tallies == 0) return "a language model has no " + metric;
    return absl::StrCat("top5 is always 1 with ", model.num_tallies, " classes");
  }
  if (is_of_scores && metric != "top5" && HasClassScores(model)) {
    return absl::StrCat(metric, " cannot tell which axis of the targets ",
                        FormatSampleShape(SampleOf(plan.data(Mode::kEvaluation)->targets->shape())),
                        " counts the labels, as it can in [N, labels] or [N, labels, H, W]");
  }
  return absl::StrCat("the loss ", plan.job().loss.type, " gives no ", metric);
}

absl::Status CheckMetric(const JobPlan& plan, const MetricUse& use) {
  if (plan.data(Mode::kEvaluation) == nullptr)
    return Invalid(use.key, " needs data.eval; add that, or remove this");
  if (const Strings known(kEvalMetrics.begin(), kEvalMetrics.end());
      std::ranges::count(known, use.metric) == 0) {
    return Invalid(use.key, " has the unknown metric '", use.metric, "'; ",
                   Suggest(use.metric, known));
  }
  Strings metrics = MetricsOfTask(plan);
  if (std::ranges::count(metrics, use.metric) > 0) return absl::OkStatus();
  const std::string last = metrics.back();
  metrics.pop_back();
  return Invalid(WhyThereIsNo(plan, use.metric), "; use ", absl::StrJoin(metrics, ", "),
                 metrics.empty() ? "" : " or ", last);
}

// Whether some class, or label, is true of some targets but not of all.
absl::StatusOr<bool> DoTargetsDiffer(const Column& targets, const ScorerOptions& options) {
  std::vector<float> values(targets.sample_elements());
  std::vector<std::optional<float>> first(options.chooses_class ? 1 : options.classes);
  for (int64_t sample = 0; sample < targets.shape().front(); ++sample) {
    LS_TRY(targets.Read(sample, {0, std::ssize(values)}, DType::kF32, values.data()));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (options.chooses_class && values[i] == static_cast<float>(options.ignored)) continue;
      const float value = options.chooses_class ? values[i] : static_cast<float>(values[i] > 0.5F);
      std::optional<float>& seen = first[i / options.positions];
      if (seen.value_or(value) != value) return true;
      seen = value;
    }
  }
  return false;
}

}  // namespace

absl::Status CheckMetrics(const JobPlan& plan) {
  for (const MetricUse& use : UsesOfMetrics(plan.job(), plan.mode()))
    LS_TRY(At(use.origin, CheckMetric(plan, use)));
  return absl::OkStatus();
}

absl::Status CheckAucIsDefined(const JobPlan& plan) {
  const std::vector<MetricUse> uses = UsesOfMetrics(plan.job(), plan.mode());
  const auto use = std::ranges::find(uses, "auc", &MetricUse::metric);
  if (use == uses.end()) return absl::OkStatus();
  const Dataset& data = *plan.data(Mode::kEvaluation);
  const ScorerOptions options = ScorerOptionsOf(plan).value();
  if (data.size() * options.positions > kMostTargetsForAuc) {
    return At(use->origin, Invalid("auc takes at most ", FormatCount(kMostTargetsForAuc),
                                   " targets; set data.eval.max_samples"));
  }
  LS_TRY_ASSIGN(const bool differ, DoTargetsDiffer(*data.targets, options));
  if (differ) return absl::OkStatus();
  return At(
      use->origin,
      Invalid("auc needs two classes, but all the evaluation's targets in ", data.targets->source(),
              " are the same; evaluate on other data, or take auc ", "out of ", use->key));
}

std::optional<ScorerOptions> ScorerOptionsOf(const JobPlan& plan) {
  const Model& model = plan.model();
  const Dataset* data = plan.data(Mode::kEvaluation);
  if (data == nullptr || !HasClassScores(model)) return std::nullopt;
  const std::vector<MetricUse> uses = UsesOfMetrics(plan.job(), Mode::kTraining);
  const Strings possible = MetricsOfTask(plan);
  const auto wants = [&](const char* metric) {
    return std::ranges::count(uses, metric, &MetricUse::metric) > 0 &&
           std::ranges::count(possible, metric) > 0;
  };
  const bool chooses = ChoosesClass(model);
  ScorerOptions options = {
      .chooses_class = chooses,
      .classes = model.num_tallies,
      .positions = data->targets->sample_elements() / (chooses ? 1 : model.num_tallies),
      .ignored = static_cast<int64_t>(model.target_rule.exception.value_or(-1)),
      .f1 = wants("f1"),
      .auc = wants("auc"),
      .top5 = wants("top5")};
  const bool has_matrix =
      chooses ? options.classes <= kMostClassesForConfusion : options.is_binary();
  if (!has_matrix && !options.f1 && !options.auc && !options.top5) return std::nullopt;
  options.class_names = data->class_names;
  return options;
}

}  // namespace lockstep
