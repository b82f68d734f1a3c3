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
// What an earlier run left there stays as it is until TakeOver, so a job that cannot even make a
// step costs nothing.
class RunFolder {
 public:
  enum class IfTaken { kRefuse, kOverwrite, kResume };

  // Locks the folder if it exists, and changes nothing.
  static absl::StatusOr<RunFolder> Open(const std::filesystem::path& path, IfTaken if_taken);

  // For a job on several machines, any of which may come to keep the folder. It checks nothing.
  static RunFolder Name(const std::filesystem::path& path, IfTaken if_taken);
  absl::Status CheckIsFree() const;
  // Hand the folder from one of those machines to another. Adopt is in place of Begin.
  void Release();
  absl::Status Adopt();

  // Creates the folder and the run's files. `inputs` are files that the job reads, and that must
  // survive. If it is refused, nothing has changed.
  absl::Status Begin(const std::string& job_text, const std::vector<std::string>& inputs);

  // Whether that is the job.yaml of a run, in its folder.
  static bool IsJobOfRun(const std::filesystem::path& file);

  // For `lockstep status`.
  struct Contact {
    std::string address;
    std::string token;  // Only one that the job has made for itself.
  };
  // Empty if no job is running there.
  static std::optional<Contact> FindCoordinator(const std::filesystem::path& path);
  void NoteCoordinator(const Contact& contact);

  const std::filesystem::path& path() const { return path_; }
  CheckpointDirectory directory() const {
    return CheckpointDirectory(path_ / run_file::kCheckpoints);
  }
  MetricsFile& metrics() { return metrics_; }
  // An error if TensorBoard's files lack anything. They get nothing while `keeps_other_run`.
  absl::Status ShowInTensorBoard(const RunEvent& event);
  // For opening at once: an open file follows its renaming.
  std::string LogPath(int slot) const;

  bool is_as_found() const { return is_waiting_; }
  // The folder holds another run, which TakeOver will remove.
  bool keeps_other_run() const { return is_waiting_ && if_taken_ == IfTaken::kOverwrite; }
  // Does nothing the second time.
  absl::Status TakeOver();

  // These take the names of a worker's drafts.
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
  bool is_waiting_ = false;  // For TakeOver.
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_RUN_FOLDER_H_
