#ifndef LOCKSTEP_LAUNCHER_RUN_RUN_FOLDER_H_
#define LOCKSTEP_LAUNCHER_RUN_RUN_FOLDER_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "launcher/run/metrics_file.h"
#include "launcher/run/names.h"
#include "launcher/run/tensorboard.h"

namespace lockstep {

// The folder that a training run writes. One launcher holds it at a time.
//
// What an earlier run left there stays as it is until TakeOver, so a job that fails before its
// first step destroys nothing.
class RunFolder {
 public:
  enum class IfTaken { kRefuse, kOverwrite, kResume };

  // Locks the folder if it exists, and changes nothing.
  static absl::StatusOr<RunFolder> Open(const std::filesystem::path& path, IfTaken if_taken);

  // Neither locks nor checks the folder. It is for a job on several machines, any of which may come
  // to keep the folder.
  static RunFolder Name(const std::filesystem::path& path, IfTaken if_taken);
  // Fails if the folder holds files that this run may not replace or resume.
  absl::Status CheckIsFree() const;
  // These hand the folder from one machine to another. The new keeper calls Adopt instead of Begin.
  void Release();
  absl::Status Adopt();
  // Takes the lock, unless the keeper still has it.
  bool TryLock();

  // Creates the folder and the run's files. `inputs` are files that the job reads, and that must
  // survive. If it is refused, nothing has changed.
  absl::Status Begin(const std::string& job_text, const std::vector<std::string>& inputs);

  // Whether that is the job.yaml of a run, in its folder.
  static bool IsJobOfRun(const std::filesystem::path& file);

  // How `lockstep status` reaches the job's coordinator.
  struct Contact {
    std::string address;
    std::string token;  // Empty unless the job has made its own. A user's is never stored.
  };
  // Gives nothing if no job is running there.
  static std::optional<Contact> FindCoordinator(const std::filesystem::path& path);
  void NoteCoordinator(const Contact& contact);

  const std::filesystem::path& path() const { return path_; }
  CheckpointDirectory directory() const {
    return CheckpointDirectory(path_ / run_file::kCheckpoints);
  }
  MetricsFile& metrics() { return metrics_; }
  // Fails if some event could not be written yet. Events are held while `keeps_other_run`.
  absl::Status ShowInTensorBoard(const RunEvent& event);
  // Open the log at once, since TakeOver may rename it.
  std::string LogPath(int local_rank) const;

  // Whether the folder holds an earlier run that TakeOver has not touched yet.
  bool is_as_found() const { return is_waiting_; }
  // The folder holds another run, which TakeOver will remove.
  bool keeps_other_run() const { return is_waiting_ && if_taken_ == IfTaken::kOverwrite; }
  // Removes or extends the earlier run, and gives this run's files their final names. Later calls
  // do nothing.
  absl::Status TakeOver();

  // A draft is a file or folder that a worker has written under a temporary name.
  absl::Status PublishCheckpoint(const std::string& draft, int64_t step);
  absl::Status PublishBest(const std::string& draft);
  absl::Status PublishModel(const std::string& draft);

  void RemoveDrafts(std::string_view suffix) const;
  void RemoveUnfinishedFiles() const;

 private:
  absl::Status Lock();
  absl::Status OpenMetrics();
  // The files that have our names, followed by `suffix`.
  std::vector<std::filesystem::path> FilesInOurPlaces(std::string_view suffix) const;
  std::vector<std::filesystem::path> EarlierFiles() const;
  absl::Status CheckInputsSurvive(const std::vector<std::string>& inputs) const;

  std::filesystem::path path_;
  IfTaken if_taken_ = IfTaken::kRefuse;
  Fd lock_;
  Fd address_file_;
  MetricsFile metrics_;
  std::optional<TensorBoardLog> tensorboard_;
  bool is_waiting_ = false;  // TakeOver has yet to be done.
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_RUN_FOLDER_H_
