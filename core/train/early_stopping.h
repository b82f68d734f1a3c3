// Decides, from the evaluations alone, whether a run ends before its last step.

#ifndef LOCKSTEP_CORE_TRAIN_EARLY_STOPPING_H_
#define LOCKSTEP_CORE_TRAIN_EARLY_STOPPING_H_

#include <optional>
#include <string>

#include "core/state/checkpoint.h"
#include "core/train/evaluation.h"
#include "core/train/job.h"

namespace lockstep {

// The best weights that early stopping implies.
BestRule BestRuleOf(const EarlyStopping& rule);

// Counts an evaluation, unless the plateau already includes its step.
void CountEvaluation(const EarlyStopping& rule, const EvalReport& report, Plateau& plateau);

// False for a job without early stopping.
bool IsOutOfPatience(const Job& job, const Plateau& plateau);
// Says why such a run has stopped.
std::string DescribePlateau(const EarlyStopping& rule, const Plateau& plateau);

// Gives what must be the same for a saved plateau to count for this job. It is empty for a job
// without early stopping.
std::string PlateauRuleOf(const Job& job);
// Gives the saved plateau if it counts, and else a new one.
Plateau ResumePlateau(const Job& job, const SavedProgress& saved);
// Says why the job makes no step after that checkpoint, if early stopping is the cause.
std::optional<std::string> DescribeEarlierStop(const Job& job, const SavedProgress& saved);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_EARLY_STOPPING_H_
