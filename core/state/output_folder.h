#ifndef LOCKSTEP_CORE_STATE_OUTPUT_FOLDER_H_
#define LOCKSTEP_CORE_STATE_OUTPUT_FOLDER_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/state/folder_lock.h"

namespace lockstep {

// The folder that a job has locked and writes to. It is held by a descriptor, so the job follows it
// when it is moved, and never writes to another that takes its name.
//
// If the folder fails, the job can go on in a rescue folder, which is new and private to the user.
class OutputFolder {
 public:
  OutputFolder() = default;
  explicit OutputFolder(std::filesystem::path name) : given_(std::move(name)), path_(given_) {}

  // Creates the folder if need be, and refuses one that another job holds. Only a job on several
  // machines needs an id. Later calls do nothing.
  absl::Status Lock(std::optional<int64_t> job_id = std::nullopt);
  // Says that the folder is unguarded, if its file system has no locks. Otherwise it is empty.
  const std::string& lock_warning() const { return lock_warning_; }

  // Once the folder is locked, this path under /proc leads to it, or to the rescue folder that has
  // replaced it. It works in all of the user's processes on this machine.
  const std::filesystem::path& path() const { return path_; }
  // The path that the user gave while that leads to the folder, and otherwise where it is now.
  std::filesystem::path name() const;
  const std::filesystem::path& given_name() const { return given_; }
  // These replace `path` with `name` in a message.
  std::string Show(std::string_view text) const;
  absl::Status Show(const absl::Status& status) const;

  // Fails if the folder has been deleted, or if another job has taken it after the lock was
  // removed. If the lock is merely missing, it is taken again.
  absl::Status CheckIsHeld();

  // Keeps the file open, so that Restore can bring it back. It need not exist.
  void Remember(const char* file);
  // Writes the remembered file into the folder if it is missing there. DATA_LOSS means that it can
  // no longer be read, and it is then forgotten.
  absl::Status Restore();

  // A rescue folder is on trial until Settle or GoBack. TryElsewhere gives false once every place
  // has been tried since the last Settle or ForgetTrials.
  bool TryElsewhere();
  bool is_on_trial() const { return trial_ != nullptr; }
  // Stays in the present folder, and removes those that failed their trial.
  void Settle();
  void GoBack();
  // Removes the folders that failed their trial, but for those that hold `file`, which it gives.
  std::vector<std::filesystem::path> ForgetTrials(const char* file);
  // Whether the job has settled in a rescue folder.
  bool is_rescued() const { return is_rescued_; }

 private:
  void Enter(const FolderLock& place) const;

  std::filesystem::path given_;
  std::filesystem::path path_;
  std::filesystem::path origin_;  // The folder's absolute path when it was locked.
  uint64_t job_ = 0;
  std::string lock_warning_;
  Fd current_;  // The descriptor in `path`. It is a copy of the trial's, or else of the home's.
  std::unique_ptr<FolderLock> home_;
  std::unique_ptr<FolderLock> trial_;
  std::vector<std::filesystem::path> tried_;
  size_t next_parent_ = 0;
  bool is_rescued_ = false;
  std::string remembered_name_;
  Fd remembered_;
};

// Puts all that `source` holds at `path`, in one step. DATA_LOSS means that it cannot be read.
absl::Status CopyOpenFile(const Fd& source, const std::filesystem::path& path);

// Replaces `from` with `to` in an error's message.
absl::Status ReplacePath(const absl::Status& status, const std::string& from,
                         const std::string& to);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_OUTPUT_FOLDER_H_
