// File descriptors, memory maps and safe writing.

#ifndef LOCKSTEP_CORE_BASE_FILE_H_
#define LOCKSTEP_CORE_BASE_FILE_H_

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "core/base/status.h"

namespace lockstep {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// A whole file in memory, shared with every other process that maps it.
class Mapping {
 public:
  enum class Access { kRead, kReadWrite };
  static absl::StatusOr<std::shared_ptr<Mapping>> Create(const Fd& file, Access access);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  char* data() const { return data_; }
  std::string_view bytes() const { return {data_, size_}; }

 private:
  Mapping(char* data, size_t size) : data_(data), size_(size) {}
  char* data_;
  size_t size_;
};

// Both return false if the path cannot be examined. For a dangling symbolic link, Exists is false
// and IsTaken is true.
bool Exists(const std::string& path);
bool IsTaken(const std::string& path);

absl::StatusOr<Fd> OpenForReading(const std::string& path);
absl::StatusOr<std::shared_ptr<Mapping>> MapForReading(const std::string& path);

// Creates an empty in-memory file with no path. It is freed when its last descriptor is closed.
absl::StatusOr<Fd> CreateMemoryFile(const char* label);

// Reads to the end of the file, so pipes and /proc work too. Fails on more than `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::string& path, size_t max_bytes);

absl::Status WriteAll(const Fd& file, std::string_view bytes);

// Creates or replaces `path` and waits until the bytes are on disk.
absl::Status WriteFileDurably(const std::string& path, std::span<const std::string_view> pieces);
inline absl::Status WriteFileDurably(const std::string& path, std::string_view bytes) {
  return WriteFileDurably(path, {&bytes, 1});
}

// Waits until the folder's entries are on disk, where the file system can do that.
void SyncFolder(const std::string& path);

// Renames a finished file to its final name, so that readers see all of it or none.
absl::Status PublishFile(const std::string& from, const std::string& to);

// Writes a temporary file named `path` + `draft_suffix` and renames it to `path`. The temporary
// file is removed on failure.
absl::Status ReplaceFile(const std::string& path, std::string_view bytes,
                         std::string_view draft_suffix);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_FILE_H_
