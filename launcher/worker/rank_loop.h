#ifndef LOCKSTEP_LAUNCHER_WORKER_RANK_LOOP_H_
#define LOCKSTEP_LAUNCHER_WORKER_RANK_LOOP_H_

#include <chrono>
#include <memory>

#include "core/train/ballot.h"
#include "core/train/trainer.h"
#include "launcher/worker/activity.h"
#include "launcher/worker/state_files.h"

namespace lockstep {

// What a worker does as a rank of each group in turn: it catches up with its peers, and then
// trains, evaluates and saves with them. The state that it holds lasts from group to group.
class RankLoop {
 public:
  // All must outlive the loop.
  struct Parts {
    const JobPlan& plan;
    Device& device;
    const CommunicatorDef& communicator;
    CoordinatorClient& coordinator;
    const Activity& activity;
    StateFiles* files;  // Null if the job only evaluates.
  };

  enum class Next { kLeave, kRegroup };

  static absl::StatusOr<std::unique_ptr<RankLoop>> Create(const Parts& parts);

  // After an error for which IsLossOfGroup holds, it can go on in another group.
  absl::StatusOr<Next> RunIn(const Group& group);

  // A save that is under way is from before any error, and still good.
  void FinishSaving() {
    if (saver_) saver_->Wait().IgnoreError();
  }

 private:
  using Clock = std::chrono::steady_clock;

  explicit RankLoop(const Parts& parts) : parts_(parts), rules_(parts.plan.job().checkpoint) {}
  absl::Status CatchUp(const Group& group, const RankContext& rank);
  absl::StatusOr<Next> Train(const RankContext& rank, Trainer& trainer);
  absl::StatusOr<Wishes> OwnWishes(bool may_regroup);
  absl::Status Step(Trainer& trainer);
  absl::StatusOr<EvalReport> Evaluate(Trainer& trainer);
  absl::Status Settle(Trainer& trainer, bool save_is_wished);
  absl::Status Save(const SaveOrder& order);
  absl::StatusOr<Next> SaveAndLeave(bool finished);

  const Parts parts_;
  const CheckpointSpec& rules_;
  std::unique_ptr<Replica> replica_;
  std::unique_ptr<Saver> saver_;
  bool stop_is_asked_ = false;
  Clock::time_point last_checkpoint_ = Clock::now();
  std::optional<Clock::time_point> step_start_;  // The previous step's end, less evaluation.
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_RANK_LOOP_H_
