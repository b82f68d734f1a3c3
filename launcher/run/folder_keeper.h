#ifndef LOCKSTEP_LAUNCHER_RUN_FOLDER_KEEPER_H_
#define LOCKSTEP_LAUNCHER_RUN_FOLDER_KEEPER_H_

#include <optional>
#include <string>
#include <vector>

#include "core/train/job_plan.h"
#include "core/train/save_retries.h"
#include "launcher/protocol/messages.h"
#include "launcher/run/ending.h"
#include "launcher/run/folder_share.h"
#include "launcher/run/run_log.h"

namespace lockstep {

// Decides whether this machine keeps the run folder, and if it does, publishes there what the
// workers write. Of the machines in a group that see the same folder, the first is its keeper.
class FolderKeeper {
 public:
  struct Options {
    bool is_in_cluster = false;
    std::string job_text;
    Strings inputs;  // The files that the job reads.
    // The step of the folder's newest whole checkpoint, and the damaged ones that are newer.
    std::optional<int64_t> saved_step;
    std::vector<CheckpointDirectory::Damage> damaged;
    std::string import_record;  // As in JobFile.
  };

  // All that is passed by reference must outlive it.
  FolderKeeper(const JobPlan& plan, RunFolder& folder, RunLog& log, Console& console,
               Options options);

  bool keeps() const { return state_.is_kept_here; }
  FolderState state() const;

  // Makes this machine the keeper. In a cluster, OnGroup does that. A refusal changes nothing.
  absl::Status Begin();
  // Sets aside the damaged checkpoints of the options, once this machine is the keeper.
  void SetAsideDamaged();

  // Call it before workers start. `came_late` means that the job is under way.
  absl::Status OnAssignment(const NodeAssignment& assignment, bool came_late,
                            RunFolder::Contact contact);
  absl::Status OnGroup(const decision::Formed& group);
  absl::Status OnStep(int64_t step);
  // The group has gone back to the checkpoint of `step`, or for 0 to the start.
  void OnLoaded(int64_t step);
  // No group is left, and a worker offers the state after `step`. Gives whether the folder lacks
  // it. This machine takes over from a keeper that has ended. Any other keeper may be training on
  // beyond a partition, so this machine then only adds its checkpoint, as a guest.
  bool WantsState(int64_t step);
  SaveStep PlanSave(const SaveRequest& request);
  void OnStopping() { retries_.Hurry(); }
  void OnWritten(const notice::Written& written);
  void SetAside(const CheckpointDirectory::Damage& damage);

  // Call it when the workers have ended, to learn what the other machines have done in the folder.
  void LookAgain(bool has_finished);
  // `is_over` is as in Outcome.
  void Close(int64_t last_step, EndStatus status, bool is_over);

 private:
  absl::Status BecomeKeeper();
  void SetKeeping(bool keeps);
  void Release();
  // Gives the steps of the checkpoints, unless they belong to a run that is about to be replaced.
  std::vector<int64_t> OwnSteps() const;
  void SetAsideAbandoned(int64_t step);
  bool SeesModel() const;
  void Reclaim();
  absl::Status Publish(const notice::Written& written);
  void NoteFate(const notice::Written& written);
  void NoteNewestStep();
  void WarnOfFile(int64_t step, const std::string& text);

  const JobPlan& plan_;
  RunFolder& folder_;
  RunLog& log_;
  Console& console_;
  Options options_;
  std::optional<FolderShare> share_;  // Present in a cluster.
  FolderState state_;
  SaveRetries retries_;
  std::vector<notice::Written>
      attempt_;       // The files of the latest attempt to save, and their fates.
  int64_t step_ = 0;  // Of the latest save or, if that has written nothing, the latest step.
  RunFolder::Contact contact_;
  int64_t keeper_node_ = 0;  // In the latest group.
  bool came_late_ = false;
  // This machine has joined late, and its folder may hold checkpoints that are ahead of the job.
  bool may_be_ahead_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_FOLDER_KEEPER_H_
