#ifndef LOCKSTEP_LAUNCHER_SYSTEM_TEMPORARY_FOLDER_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_TEMPORARY_FOLDER_H_

#include <filesystem>
#include <utility>

#include "core/base/status.h"

namespace lockstep {

// Owns a new folder that only this user may enter, and removes it with all that it holds.
class TemporaryFolder {
 public:
  static absl::StatusOr<TemporaryFolder> Create(const std::filesystem::path& parent);

  TemporaryFolder() = default;
  TemporaryFolder(TemporaryFolder&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  TemporaryFolder& operator=(TemporaryFolder&& other) noexcept {
    std::swap(path_, other.path_);
    return *this;
  }
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_TEMPORARY_FOLDER_H_
