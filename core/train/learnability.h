// A job whose model or learning rate rules out a useful result is refused before it starts.

#ifndef LOCKSTEP_CORE_TRAIN_LEARNABILITY_H_
#define LOCKSTEP_CORE_TRAIN_LEARNABILITY_H_

#include <optional>
#include <string>

#include "core/train/job_plan.h"

namespace lockstep {

// Refuses a model that no weights could make fit the training data: one whose output ignores its
// input, or cannot take the values that the loss and the targets ask for. The targets must have
// passed their own checks.
absl::Status CheckModelCanLearn(const JobPlan& plan);
// The same, but a run that has begun may always go on, since it cannot change its model.
absl::Status CheckNewRunCanLearn(const JobPlan& plan);

// Refuses a resumed run that has steps left, if its schedule has no learning rate for any of them.
absl::Status CheckRateIsLeft(const JobPlan& plan);

// Says what becomes of a resumed run's learning rate, if its decay spanned `earlier_span` steps and
// has been fitted to another length.
std::optional<std::string> DescribeRateJump(const JobPlan& plan, int64_t earlier_span);

// Notes on a run that can learn, but less than it seems to: its last activation caps its
// probabilities, or some of its steps have a much lower rate than the optimizer's `lr` says.
Strings LearningWarnings(const JobPlan& plan);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_LEARNABILITY_H_
