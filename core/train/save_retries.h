#ifndef LOCKSTEP_CORE_TRAIN_SAVE_RETRIES_H_
#define LOCKSTEP_CORE_TRAIN_SAVE_RETRIES_H_

#include <functional>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "core/state/output_folder.h"
#include "core/train/state_files.h"

namespace lockstep {

// Decides, for the owner of a folder, what follows an attempt to save.
//
// If the folder is no longer the job's, any save goes to a rescue folder at once. Otherwise only a
// run's last save is repeated: in the folder for LOCKSTEP_SAVE_TIMEOUT seconds, then once in each
// rescue folder, and if none takes it, in the folder again for 20 times as long. A job that is
// being stopped may soon be killed, so it has a sixth of the first wait, and none of the second.
class SaveRetries {
 public:
  using Warn = std::function<void(const std::string&)>;

  // The folder must outlive it.
  SaveRetries(OutputFolder& folder, Warn warn) : folder_(folder), warn_(std::move(warn)) {}

  SaveStep Next(const SaveRequest& request);
  // Tells it how one file of the present attempt went.
  void Note(const absl::Status& status) { error_.Update(status); }
  // The job has been asked to stop.
  void Hurry() { is_hurried_ = true; }

  // Whether the present save has failed once and is being repeated.
  bool is_retrying() const { return failing_since_.has_value(); }
  // After kUnsaved, why the job's own folder did not take the save.
  const absl::Status& cause() const { return cause_; }

 private:
  SaveStep Recover(const SaveRequest& request, bool is_held);
  SaveStep Succeed();
  SaveStep GiveUp();

  OutputFolder& folder_;
  const Warn warn_;
  bool is_hurried_ = false;
  std::filesystem::path known_name_;  // Where the user believes the folder to be.

  // These belong to the present save.
  absl::Status error_;  // Of the latest attempt.
  absl::Status cause_;
  std::optional<absl::Time> failing_since_;
  std::optional<absl::Time> next_attempt_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_SAVE_RETRIES_H_
