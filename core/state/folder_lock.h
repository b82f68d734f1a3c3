#ifndef LOCKSTEP_CORE_STATE_FOLDER_LOCK_H_
#define LOCKSTEP_CORE_STATE_FOLDER_LOCK_H_

#include <filesystem>
#include <memory>
#include <string>

#include "core/base/file.h"

namespace lockstep {

// Keeps other jobs out of a folder, and lets the machines of one job in together.
//
// NFS and Lustre keep a folder's own locks on one client, so the locks are on regular files. Each
// holder locks a file of its own in kName, named after its job, and then makes sure that no other
// job's file is locked. Anyone who can read those files can test them.
class FolderLock {
 public:
  static constexpr const char* kName = ".lock";

  // Whether a job holds the folder. It fails if that cannot be found out.
  static absl::StatusOr<bool> IsHeld(const std::filesystem::path& folder);

  // ALREADY_EXISTS means that another job holds the folder.
  static absl::StatusOr<std::unique_ptr<FolderLock>> Take(const std::filesystem::path& folder,
                                                          uint64_t job);
  ~FolderLock();

  const Fd& folder() const { return folder_; }
  // An error if the file system has no locks, so that the folder is unguarded.
  const absl::Status& guard() const { return guard_; }

  // Takes the lock again if its file has been removed. NOT_FOUND means that the folder has been
  // deleted, and ALREADY_EXISTS that another job has had it since.
  absl::Status Renew();
  // Removes the files of holders that were killed.
  void RemoveDeadFiles() const;

 private:
  FolderLock(Fd folder, uint64_t job);
  absl::Status Acquire();
  std::filesystem::path locks_path() const;

  const Fd folder_;
  const std::string job_;   // The start of the names of this job's files.
  const std::string name_;  // Of this holder's file.
  Fd locks_;
  Fd file_;
  absl::Status guard_;
};

// Whether `path` leads to that file.
bool IsFileAt(const Fd& file, const std::filesystem::path& path);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_FOLDER_LOCK_H_
