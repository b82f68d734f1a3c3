#ifndef LOCKSTEP_CORE_TRAIN_COMMITTER_H_
#define LOCKSTEP_CORE_TRAIN_COMMITTER_H_

#include <memory>
#include <vector>

#include "core/graph/program.h"
#include "core/train/job_plan.h"

namespace lockstep {

// Runs the commit on a replica, within its running checksums. It needs no group.
class Committer {
 public:
  // The plan, the replica and `sums`, which has each bucket's, must outlive it. So must the
  // replica's present shards.
  static absl::StatusOr<std::unique_ptr<Committer>> Create(const JobPlan& plan, Replica& replica,
                                                           Device& device,
                                                           std::span<Region* const> sums,
                                                           Timeline* timeline);

  // Gives one commit for later, which keeps the sums' memory when all else of the group has gone.
  std::function<absl::Status()> Postpone(int64_t step, const StepScalars& scalars) const;

  const Program& program() const { return program_; }

  // Queues the commit. Allocates nothing.
  absl::Status Run(int64_t step, const StepScalars& scalars, const Buffer& workspace);

 private:
  Committer(const JobPlan& plan, Replica& replica, Device& device)
      : plan_(plan), replica_(replica), device_(device) {}

  const JobPlan& plan_;
  Replica& replica_;
  Device& device_;
  ShardSet* shards_ = nullptr;
  Program program_;
  bool reports_checksums_ = false;
  Region pinned_scalars_;
  Region scalars_;
  std::vector<Region*> ports_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_COMMITTER_H_
