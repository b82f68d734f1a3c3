// Which metrics a job's evaluations can have, and which they compute.

#ifndef LOCKSTEP_CORE_TRAIN_METRICS_H_
#define LOCKSTEP_CORE_TRAIN_METRICS_H_

#include <optional>

#include "core/train/job_plan.h"
#include "core/train/scorer.h"

namespace lockstep {

// Refuses a metric of train.metrics, train.early_stopping or checkpoint.best that the task lacks.
absl::Status CheckMetrics(const JobPlan& plan);
// Refuses an AUC that the evaluation's targets leave undefined. They must have passed their checks.
absl::Status CheckAucIsDefined(const JobPlan& plan);

// Gives nothing if the plan's evaluations need no Scorer.
std::optional<ScorerOptions> ScorerOptionsOf(const JobPlan& plan);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_METRICS_H_
