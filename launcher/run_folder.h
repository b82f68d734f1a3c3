#ifndef LOCKSTEP_LAUNCHER_RUN_FOLDER_H_
#define LOCKSTEP_LAUNCHER_RUN_FOLDER_H_

#include <filesystem>
#include <string>
#include <vector>

#include "core/base/file.h"

namespace lockstep {

// The folder that a training run writes. One launcher holds it at a time.
//
// Beside an earlier run, the new files keep temporary names until ReplaceEarlierRun, so a job that
// cannot even make a step costs nothing.
class RunFolder {
 public:
  static constexpr const char* kJobFile = "job.yaml";
  static constexpr const char* kModelFile = "model.safetensors";

  struct Options {
    bool overwrite = false;
    std::vector<std::string> inputs;  // Files that the job reads, and that must survive.
  };

  // Creates the folder and its job.yaml. If it is refused, nothing in it has changed.
  static absl::StatusOr<RunFolder> Create(const std::filesystem::path& path,
                                          const std::string& job_text, const Options& options);

  std::string model_path() const { return path_ / kModelFile; }
  // Where a worker writes the weights, for PublishModel.
  std::string unpublished_model_path() const { return model_path() + kUnfinished; }
  // For opening at once: an open file follows its renaming.
  std::string LogPath(int rank) const;

  bool keeps_earlier_run() const { return keeps_earlier_run_; }
  // Does nothing if there is none.
  absl::Status ReplaceEarlierRun();

  // Writes through, so a reader sees the line at once.
  absl::Status AppendEvent(const std::string& line);

  absl::Status PublishModel() const;
  void RemoveUnfinishedFiles() const;

 private:
  static constexpr const char* kUnfinished = ".partial";

  absl::Status Lock();
  // The files that have our names, followed by `suffix`.
  std::vector<std::filesystem::path> FilesInOurPlaces(const std::string& suffix) const;
  absl::Status CheckReplaceable(const std::vector<std::filesystem::path>& files,
                                const Options& options) const;
  absl::Status TakeFinalNames() const;

  std::filesystem::path path_;
  Fd lock_;
  Fd metrics_;
  bool keeps_earlier_run_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_FOLDER_H_
