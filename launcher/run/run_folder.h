#ifndef LOCKSTEP_LAUNCHER_RUN_RUN_FOLDER_H_
#define LOCKSTEP_LAUNCHER_RUN_RUN_FOLDER_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/state/output_folder.h"
#include "launcher/run/metrics_file.h"
#include "launcher/run/names.h"
#include "launcher/run/tensorboard.h"

namespace lockstep {

// The folder that a training run writes. One job holds it at a time. The errors of its methods may
// hold paths that OutputFolder::Show has yet to translate.
//
// What an earlier run left there stays as it is until TakeOver, so a job that fails before its
// first step destroys nothing.
class RunFolder {
 public:
  enum class IfTaken { kRefuse, kOverwrite, kResume };

  RunFolder() = default;
  // Neither locks nor checks the folder.
  RunFolder(const std::filesystem::path& path, IfTaken if_taken)
      : output_(path), if_taken_(if_taken) {}

  // Locks the folder if a job has ever done so, and changes nothing.
  absl::Status LockIfUsed(std::optional<int64_t> job_id = std::nullopt);
  // Fails if the folder holds files that this run may not replace or resume.
  absl::Status CheckIsFree() const;
  // These hand the folder from one machine to another. The new keeper calls Adopt instead of Begin.
  void Release();
  absl::Status Adopt();
  // Whether the machine that last kept the folder still runs, and has not released it.
  bool has_keeper() const { return FindCoordinator(path()).has_value(); }

  // Creates the run's files in the folder, which must be locked. `inputs` are files that the job
  // reads, and that must survive. If it is refused, nothing has changed.
  absl::Status Begin(const std::vector<std::string>& inputs);

  // Gives it the texts of job.yaml and of the JSON files that go with the weights, by their names.
  void SetTexts(std::string_view job_text, std::map<std::string, std::string> records);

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

  OutputFolder& output() { return output_; }
  const OutputFolder& output() const { return output_; }
  // The first is for using files, and the second for naming them to the user.
  const std::filesystem::path& path() const { return output_.path(); }
  std::filesystem::path name() const { return output_.name(); }
  CheckpointDirectory directory() const {
    return CheckpointDirectory(path() / run_file::kCheckpoints);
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

  // Takes the folder over and writes all that weights need beside them. It writes again whatever
  // has gone since, so it also fills a rescue folder. DATA_LOSS means that only the best weights
  // are lacking, for good.
  absl::Status Complete();

  // A draft is a file or folder that a worker has written under a temporary name. Call Complete
  // first.
  absl::Status PublishCheckpoint(const std::string& draft, int64_t step);
  absl::Status PublishBest(const std::string& draft);
  absl::Status PublishModel(const std::string& draft);

  void RemoveDrafts(std::string_view suffix) const;
  void RemoveUnfinishedFiles() const;

 private:
  absl::Status OpenMetrics();
  // The files that have our names, followed by `suffix`.
  std::vector<std::filesystem::path> FilesInOurPlaces(std::string_view suffix) const;
  std::vector<std::filesystem::path> EarlierFiles() const;
  absl::Status CheckInputsSurvive(const std::vector<std::string>& inputs) const;

  OutputFolder output_;
  IfTaken if_taken_ = IfTaken::kRefuse;
  std::string job_file_;
  std::map<std::string, std::string> records_;
  Fd address_file_;
  MetricsFile metrics_;
  std::optional<TensorBoardLog> tensorboard_;
  bool is_waiting_ = false;  // TakeOver has yet to be done.
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_RUN_FOLDER_H_
