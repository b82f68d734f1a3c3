// The figures of an evaluation, from its sums.

#ifndef LOCKSTEP_CORE_TRAIN_EVALUATION_H_
#define LOCKSTEP_CORE_TRAIN_EVALUATION_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/attrs.h"
#include "core/model/loss_totals.h"

namespace lockstep {

class JobPlan;

// The metrics that an evaluation may have, as EvalReport::Metric names them.
inline constexpr std::array kEvalMetrics = {"loss", "accuracy", "mae", "rmse", "f1", "auc", "top5"};

// Whether a higher value of that metric is the better one.
bool IsHigherBetter(std::string_view metric);

// counts[i * size + j] targets of the class i got the prediction j.
struct ConfusionMatrix {
  static constexpr int64_t kMostClasses = 20;

  int64_t size() const { return std::ssize(classes) + (other_classes > 0 ? 1 : 0); }

  Strings classes;  // If there are too many, these are the ones that are most often confused.
  int64_t other_classes = 0;  // So many others share one more row and column.
  Ints counts;
};

// Errors are in the user's units. A figure that covers all targets can hide a class or a column on
// which the model fails, so the report also has what would show that.
struct EvalReport {
  struct ColumnErrors {
    std::string name;  // The column's number, from 0, if the data does not name it.
    double mae;
    double rmse;
  };

  int64_t step;  // The steps taken before it.
  double loss;
  int64_t samples;
  std::optional<double> accuracy;
  std::optional<double> mae;
  std::optional<double> rmse;

  // The accuracy of always giving the most frequent class, or each label's most frequent value. A
  // language model has none.
  std::optional<double> majority_share;
  // The classes that occur but that the model never predicts, and the names of the most frequent of
  // them. Each label of a multi-label target has the classes "NAME" and "not NAME".
  int64_t never_predicted_count = 0;
  Strings never_predicted;
  // It is empty for a single column, and for very many that have no names, such as pixels.
  std::vector<ColumnErrors> columns;

  // Each is there if the job names it, and is scikit-learn's.
  std::optional<double> f1;
  std::optional<double> auc;
  std::optional<double> top5;
  std::optional<ConfusionMatrix> confusion;
  bool is_of_average = false;  // The figures are those of the weights' moving average.
  std::string early_stop;      // If the run ends here, before its last step, this says why.

  // Gives a metric by its name in metrics.jsonl, or nothing if the task has no such metric.
  std::optional<double> Metric(std::string_view name) const;
};

// Whether the plan's evaluations have `mae` and `rmse`.
bool ReportsErrors(const JobPlan& plan);

// `totals` and `tallies` are sums over all of the plan's evaluation data.
EvalReport SummarizeEvaluation(const JobPlan& plan, int64_t step, const LossTotals& totals,
                               std::span<const Tally> tallies);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_EVALUATION_H_
