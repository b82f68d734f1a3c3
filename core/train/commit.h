// The commit: the only part of a step that changes lasting state.

#ifndef LOCKSTEP_CORE_TRAIN_COMMIT_H_
#define LOCKSTEP_CORE_TRAIN_COMMIT_H_

#include "core/model/optimizer.h"
#include "core/state/state_layout.h"
#include "core/train/job.h"

namespace lockstep {

struct CommitGraph {
  Graph graph;  // Reads StepScalars at kScalarsPort; runs the optimizer and the state updates.
  double lr;    // Before the schedule.
  Strings state_names;
};

// `model` must train at least one variable.
absl::StatusOr<CommitGraph> BuildCommitGraph(const Job& job, const Model& model,
                                             const StateLayout& layout);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_COMMIT_H_
