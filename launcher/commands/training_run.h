#ifndef LOCKSTEP_LAUNCHER_COMMANDS_TRAINING_RUN_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_TRAINING_RUN_H_

#include <deque>
#include <optional>

#include "launcher/commands/commands.h"
#include "launcher/protocol/events.h"
#include "launcher/run/folder_share.h"
#include "launcher/run/run_folder.h"
#include "launcher/system/progress.h"

namespace lockstep {

// The launcher's side of training: it keeps the run folder and the terminal up to date with what
// the workers do, and says how it ended.
class TrainingRun : private JobObserver {
 public:
  // `saved_step` is that of the folder's newest checkpoint, and `damaged` are newer ones.
  TrainingRun(const CheckedJob& checked, RunFolder& folder, const WorkerSpec& spec,
              std::optional<int64_t> saved_step, std::vector<CheckpointDirectory::Damage> damaged);

  // For a job that is alone; in a cluster each group decides which machine keeps a folder. If it is
  // refused, nothing has changed.
  absl::Status BeginFolder();

  ExitCode Run(Machine& machine);

 private:
  absl::Status OnRecord(const Record& record) override;
  void OnFault(absl::Time time, const decision::Survived& fault, const Strings& during) override;
  void OnStall(absl::Time time, const Failure& stall) override;
  absl::Status OnAssignment(const Machine& machine) override;
  void OnNote(const std::string& text) override;
  absl::Status OnGroup(absl::Time time, const decision::Formed& group) override;
  bool keeps_folder() const override { return keeps_; }
  absl::Status OnNotice(const Notice& notice) override;
  void OnStopping(const std::string& signal, bool others_go_on) override;
  void OnWorkerGone(int pid) override;

  Strings LogPaths() const;
  absl::Status ChooseKeeper(const decision::Formed& group);
  void WriteHeldLines(bool is_first_keeper);
  void SetAsideAbandoned(int64_t step);
  bool SeesModel() const;
  void ReleaseFolder();
  void CloseFolder(EndStatus status, bool is_over);
  void SetAside(const CheckpointDirectory::Damage& damage);
  void AddEvent(const RunEvent& event);
  void WarnOfFile(int64_t step, const std::string& message);
  absl::Status KeepProfile(const notice::Profiles& profiles);
  absl::Status RecordData();
  void Publish(const notice::Written& written);
  // The last message, for a run that has no final model.
  std::pair<ExitCode, std::string> Explain(const absl::StatusOr<Outcome>& outcome);
  std::string DescribeStop(const Outcome& outcome) const;
  std::string DescribeSaved() const;

  const CheckedJob& checked_;
  RunFolder& folder_;
  WorkerSpec spec_;
  std::vector<CheckpointDirectory::Damage> damaged_;
  std::optional<FolderShare> share_;  // In a cluster.
  bool keeps_ = false;
  bool came_late_ = false;
  bool may_be_ahead_ = false;  // The folder's checkpoints, of the job that this machine has joined.
  std::string keeper_;         // The host, if it is another.
  RunFolder::Contact contact_;
  // The latest, while another machine keeps the folder. It may be lost before it has written them.
  std::deque<RunEvent> held_lines_;
  std::optional<Progress> progress_;
  int64_t last_step_;
  // The latest group. It is announced once it has a communicator.
  decision::Formed group_{};
  absl::Time formed_at_;
  std::optional<EvalReport> last_eval_;
  std::optional<int64_t> saved_step_;  // Of the newest checkpoint.
  absl::Status last_save_;
  absl::Status last_best_;
  std::optional<absl::Status> model_;  // How its saving went.
  bool metrics_lag_ = false;
  bool tensorboard_lags_ = false;
  bool has_recorded_data_ = false;
  std::string profile_;  // To print at the end.
  int64_t profiled_steps_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_TRAINING_RUN_H_
