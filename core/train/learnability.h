// A job whose model or learning rate rules out a useful result is refused before it starts.

#ifndef LOCKSTEP_CORE_TRAIN_LEARNABILITY_H_
#define LOCKSTEP_CORE_TRAIN_LEARNABILITY_H_

#include "core/train/job_plan.h"

namespace lockstep {

// Refuses a model that no weights could make fit the training data: one whose output ignores its
// input, or cannot take the values that the loss and the targets ask for. The targets must have
// passed their own checks.
absl::Status CheckModelCanLearn(const JobPlan& plan);

// Refuses a resumed run that has steps left, if its schedule has no learning rate for any of them.
absl::Status CheckRateIsLeft(const JobPlan& plan);

// Notes on a run that makes some of its steps at a much lower rate than the optimizer's `lr` says.
Strings RateWarnings(const JobPlan& plan);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_LEARNABILITY_H_
