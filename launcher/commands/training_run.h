#ifndef LOCKSTEP_LAUNCHER_COMMANDS_TRAINING_RUN_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_TRAINING_RUN_H_

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/commands/commands.h"
#include "launcher/run/folder_keeper.h"

namespace lockstep {

// The launcher's side of training. It supervises the workers, and passes on what they do to the
// console, the log and the folder's keeper.
class TrainingRun : private JobObserver {
 public:
  // `saved_step` is that of the folder's newest whole checkpoint, and `damaged` are newer ones.
  TrainingRun(const CheckedJob& checked, RunFolder& folder, const WorkerSpec& spec,
              std::optional<int64_t> saved_step, std::vector<CheckpointDirectory::Damage> damaged);

  // Call it before Run, unless the job is in a cluster. A refusal changes nothing.
  absl::Status BeginFolder() { return keeper_.Begin(); }

  ExitCode Run(Machine& machine);

 private:
  absl::Status OnRecord(const Record& record) override;
  void OnFault(absl::Time time, const decision::Survived& fault, const Strings& during) override;
  void OnStall(absl::Time time, const Failure& stall) override;
  absl::Status OnAssignment(const Machine& machine) override;
  void OnNote(const std::string& text) override { console_.Note(text); }
  absl::Status OnGroup(absl::Time time, const decision::Formed& group) override;
  bool keeps_folder() const override { return keeper_.keeps(); }
  absl::Status OnNotice(const Notice& notice) override;
  bool WantsState(int64_t step) override { return keeper_.WantsState(step); }
  SaveStep PlanSave(const SaveRequest& request) override { return keeper_.PlanSave(request); }
  void OnStopping(const std::string& signal, bool others_go_on) override;
  void OnWorkerGone(int pid) override;

  Strings LogPaths() const;
  absl::Status KeepProfile(const notice::Profiles& profiles);
  ExitCode PrintResult(const FolderState& state) const;

  const CheckedJob& checked_;
  RunFolder& folder_;
  WorkerSpec spec_;
  Console console_;
  RunLog log_;
  FolderKeeper keeper_;
  bool came_late_ = false;
  int64_t last_step_;
  // The latest group. Its event is written once it has a communicator.
  decision::Formed group_{};
  absl::Time formed_at_;
  std::optional<EvalReport> last_eval_;
  std::set<std::string> known_fallbacks_;
  std::string profile_;  // The table to print at the end.
  int64_t profiled_steps_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_TRAINING_RUN_H_
