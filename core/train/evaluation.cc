#include "core/train/evaluation.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/train/job_plan.h"

namespace lockstep {
namespace {

constexpr size_t kMostNamedClasses = 20;
constexpr size_t kMostUnnamedColumns = 100;

std::string NameOrNumber(const Strings& names, size_t index) {
  return index < names.size() ? names[index] : absl::StrCat(index);
}

// Gives no names unless the data has one for each of the `count` columns.
Strings TargetColumnNames(const JobPlan& plan, size_t count) {
  const Strings& names = plan.data().record.target_columns;
  return names.size() == count ? names : Strings();
}

// The number of targets in each column. A plugin's loss may count them in another way.
double TargetsPerColumn(const Dataset& data, int64_t columns) {
  const int64_t per_sample = data.targets->sample_elements() / columns;
  return static_cast<double>(data.size() * per_sample);
}

// Takes sets of classes among which the model chooses one.
class ClassSummary {
 public:
  template <typename NameOf>
  void AddChoice(std::span<const Tally> classes, const NameOf& name_of) {
    majority_ += std::ranges::max(classes, {}, &Tally::occurrences).occurrences;
    for (size_t i = 0; i < classes.size(); ++i) {
      targets_ += classes[i].occurrences;
      if (classes[i].occurrences > 0 && classes[i].predictions == 0)
        missed_.push_back({name_of(i), classes[i].occurrences});
    }
  }

  void WriteTo(EvalReport& report) && {
    report.majority_share = targets_ > 0 ? majority_ / targets_ : 0;
    report.never_predicted_count = std::ssize(missed_);
    std::ranges::stable_sort(missed_, std::greater<>(), &Missed::occurrences);
    missed_.resize(std::min(missed_.size(), kMostNamedClasses));
    for (Missed& missed : missed_) report.never_predicted.push_back(std::move(missed.name));
  }

 private:
  struct Missed {
    std::string name;
    double occurrences = 0;
  };

  double majority_ = 0;
  double targets_ = 0;
  std::vector<Missed> missed_;
};

void AddClassFigures(const JobPlan& plan, std::span<const Tally> tallies, EvalReport& report) {
  const Dataset& data = *plan.data(Mode::kEvaluation);
  const auto class_name = [&](size_t index) { return NameOrNumber(data.class_names, index); };
  ClassSummary summary;
  if (plan.model().target_rule.dtype == DType::kI32) {
    summary.AddChoice(tallies, class_name);
  } else {
    const Strings labels = TargetColumnNames(plan, tallies.size());
    const double targets = TargetsPerColumn(data, std::ssize(tallies));
    for (size_t label = 0; label < tallies.size(); ++label) {
      const Tally& yes = tallies[label];
      const Tally no = {targets - yes.occurrences, targets - yes.predictions};
      summary.AddChoice(std::array{no, yes}, [&](size_t is_yes) {
        if (tallies.size() == 1) return class_name(is_yes);
        return absl::StrCat(is_yes == 1 ? "" : "not ", NameOrNumber(labels, label));
      });
    }
  }
  std::move(summary).WriteTo(report);
}

void AddErrorFigures(const JobPlan& plan, std::span<const Tally> tallies, EvalReport& report) {
  const Dataset& data = *plan.data(Mode::kEvaluation);
  const Strings names = TargetColumnNames(plan, tallies.size());
  const bool lists =
      tallies.size() > 1 && (!names.empty() || tallies.size() <= kMostUnnamedColumns);
  const double targets = TargetsPerColumn(data, std::ssize(tallies));
  double absolute = 0;
  double squared = 0;
  for (size_t i = 0; i < tallies.size(); ++i) {
    const double unit = data.target_units[i % data.target_units.size()];
    const double mae = unit * (tallies[i].absolute_error / targets);
    const double rmse = unit * std::sqrt(tallies[i].squared_error / targets);
    absolute += mae;
    squared += rmse * rmse;
    if (lists) report.columns.push_back({NameOrNumber(names, i), mae, rmse});
  }
  const auto columns = static_cast<double>(tallies.size());
  report.mae = absolute / columns;
  report.rmse = std::sqrt(squared / columns);
}

}  // namespace

bool IsHigherBetter(std::string_view metric) {
  return metric != "loss" && metric != "mae" && metric != "rmse";
}

std::optional<double> EvalReport::Metric(std::string_view name) const {
  if (name == "f1") return f1;
  if (name == "auc") return auc;
  if (name == "top5") return top5;
  if (name == "accuracy") return accuracy;
  if (name == "mae") return mae;
  if (name == "rmse") return rmse;
  return name == "loss" ? std::optional(loss) : std::nullopt;
}

// Without tallies, the loss's own totals can be scaled back only if all columns have one unit.
bool ReportsErrors(const JobPlan& plan) {
  return plan.model().task == Task::kRegression &&
         (plan.model().num_tallies > 0 || plan.data(Mode::kEvaluation)->target_units.size() == 1);
}

EvalReport SummarizeEvaluation(const JobPlan& plan, int64_t step, const LossTotals& totals,
                               std::span<const Tally> tallies) {
  EvalReport report = {step, totals.WeightedMean(totals.loss),
                       static_cast<int64_t>(totals.samples)};
  report.is_of_average = plan.layout().has_average();
  if (plan.model().task == Task::kClassification) {
    report.accuracy = totals.Mean(totals.correct);
    if (!tallies.empty()) AddClassFigures(plan, tallies, report);
  } else if (!tallies.empty()) {
    AddErrorFigures(plan, tallies, report);
  } else if (ReportsErrors(plan)) {
    const double unit = plan.data(Mode::kEvaluation)->target_units.front();
    report.mae = unit * totals.Mean(totals.absolute_error);
    report.rmse = unit * std::sqrt(report.loss);
  }
  return report;
}

}  // namespace lockstep
