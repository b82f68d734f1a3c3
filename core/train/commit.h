// The commit: the only part of a step that changes lasting state.

#ifndef LOCKSTEP_CORE_TRAIN_COMMIT_H_
#define LOCKSTEP_CORE_TRAIN_COMMIT_H_

#include "core/model/optimizer.h"
#include "core/state/shard_set.h"
#include "core/train/job.h"

namespace lockstep {

struct CommitGraph {
  // The graph reads StepScalars at kScalarsPort: the optimizer's own, then those of each of the
  // job's groups, and last those of the average.
  static constexpr size_t kScalarsStride = AlignUp(sizeof(StepScalars));
  size_t scalars_bytes() const { return (group_lrs.size() + 2) * kScalarsStride; }
  // `step` counts all steps, and `own` is for the tensors that are in no group.
  void WriteScalars(const Job& job, int64_t step, int64_t run_steps, const StepScalars& own,
                    char* out) const;

  Graph graph;  // Runs the optimizer and the state updates, and then moves the average.
  double lr;    // Before the schedule.
  Strings state_names;
  bool reports_checksums = false;  // At kChecksumsPort; see RunningChecksum::reports.
  Floats group_lrs;
};

// `model` must train at least one variable. The graph reports checksums if `device_kind` has a
// kernel for that. With `shards`, which are at kShardsPort, it updates only those of the arrays.
absl::StatusOr<CommitGraph> BuildCommitGraph(const Job& job, const Model& model,
                                             const StateLayout& layout,
                                             std::string_view device_kind = "",
                                             const ShardSet* shards = nullptr);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_COMMIT_H_
