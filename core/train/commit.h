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
  bool reports_checksums = false;  // At kChecksumsPort; see RunningChecksum::reports.
};

// `model` must train at least one variable. The graph reports checksums if `device_kind` has a
// kernel for that.
absl::StatusOr<CommitGraph> BuildCommitGraph(const Job& job, const Model& model,
                                             const StateLayout& layout,
                                             std::string_view device_kind = "");

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_COMMIT_H_
