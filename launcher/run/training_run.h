#ifndef LOCKSTEP_LAUNCHER_RUN_TRAINING_RUN_H_
#define LOCKSTEP_LAUNCHER_RUN_TRAINING_RUN_H_

#include <optional>

#include "launcher/commands.h"
#include "launcher/progress.h"
#include "launcher/run/run_folder.h"

namespace lockstep {

// The launcher's side of training: it keeps the run folder and the terminal up to date with what
// the workers do, and says how it ended.
class TrainingRun : private JobObserver {
 public:
  // The folder must have begun.
  TrainingRun(const CheckedJob& checked, RunFolder& folder);

  void SetAside(const CheckpointShelf::Damage& damage);
  ExitCode Run(Launch launch, SignalWatch& signals);

 private:
  absl::Status OnRecord(const std::string& line) override;
  void OnFault(absl::Time time, const decision::Survived& fault, const Strings& during) override;
  void OnStall(absl::Time time, const Failure& stall) override;
  void OnCoordinator(const std::string& address) override;
  void OnGroup(absl::Time time, const decision::Formed& group) override;
  absl::Status OnReport(const Report& report) override;
  void OnStopping(const std::string& signal) override;
  void OnWorkerGone(int pid) override;

  void Record(const std::string& line);
  void WarnOfFile(int64_t step, const std::string& message);
  absl::Status RecordData();
  void Publish(const Report& report);
  // The last message, for a run that has no final model.
  std::pair<ExitCode, std::string> Explain(const absl::StatusOr<Outcome>& outcome);
  std::string DescribeSaved() const;

  const CheckedJob& checked_;
  RunFolder& folder_;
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
  bool has_recorded_data_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_TRAINING_RUN_H_
