#include "core/base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>

#include "core/base/text.h"

namespace lockstep {
namespace {

// Returns an address hint for mmap that is aligned so that a large file can use huge pages.
void* FindRoom(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  if (bytes < kHugePage) return nullptr;
  void* room = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  munmap(room, bytes + kHugePage);
  return static_cast<char*>(room) + -reinterpret_cast<uintptr_t>(room) % kHugePage;
}

}  // namespace

Fd::~Fd() {
  if (valid()) close(fd_);
}

absl::StatusOr<std::shared_ptr<Mapping>> Mapping::Create(const Fd& file, Access access) {
  struct stat info{};
  if (fstat(file.get(), &info) != 0) return SystemError("cannot read the file's size");
  void* data = nullptr;
  if (info.st_size > 0) {
    const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
    data = mmap(FindRoom(info.st_size), info.st_size, protection, MAP_SHARED, file.get(), 0);
    if (data == MAP_FAILED) return SystemError("cannot map ", FormatBytes(info.st_size));
  }
  return std::shared_ptr<Mapping>(new Mapping(static_cast<char*>(data), info.st_size));
}

Mapping::~Mapping() {
  if (size_ > 0) munmap(data_, size_);
}

bool Exists(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0;
}

bool IsTaken(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0;
}

absl::StatusOr<Fd> OpenForReading(const std::string& path) {
  Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return SystemError("cannot open ", path);
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    return Invalid(path, " is a folder; name a file");
  }
  return file;
}

absl::StatusOr<std::shared_ptr<Mapping>> MapForReading(const std::string& path) {
  LS_TRY_ASSIGN(const Fd file, OpenForReading(path));
  return At(path, Mapping::Create(file, Mapping::Access::kRead));
}

absl::StatusOr<Fd> CreateMemoryFile(const char* label) {
  Fd file(memfd_create(label, MFD_CLOEXEC));
  if (!file.valid()) return SystemError("cannot create shared memory");
  return file;
}

absl::StatusOr<std::string> ReadFile(const std::string& path, size_t max_bytes) {
  LS_TRY_ASSIGN(const Fd file, OpenForReading(path));
  std::string content;
  // The size is only a hint, as a pipe has none and a file may grow.
  if (struct stat info{}; fstat(file.get(), &info) == 0)
    content.reserve(std::min<size_t>(info.st_size, max_bytes));
  std::array<char, 1 << 16> block;
  while (true) {
    const ssize_t count = read(file.get(), block.data(), block.size());
    if (count == 0) return content;
    if (count < 0 && errno != EINTR) return SystemError("cannot read ", path);
    if (count > 0) content.append(block.data(), count);
    if (content.size() > max_bytes) {
      return Invalid(path, " is over the limit of ", FormatBytes(max_bytes),
                     "; is it the right file?");
    }
  }
}

absl::Status WriteAll(const Fd& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file.get(), bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return SystemError("cannot write");
    if (count > 0) bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status WriteFileDurably(const std::string& path, std::span<const std::string_view> pieces) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) return SystemError("cannot create ", path);
  for (const std::string_view bytes : pieces) LS_TRY(At(path, WriteAll(file, bytes)));
  if (fsync(file.get()) != 0) return SystemError("cannot write ", path);
  return absl::OkStatus();
}

void SyncFolder(const std::string& path) {
  const Fd folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.valid()) fsync(folder.get());
}

absl::Status PublishFile(const std::string& from, const std::string& to) {
  if (rename(from.c_str(), to.c_str()) != 0) return SystemError("cannot rename ", from, " to ", to);
  SyncFolder(std::filesystem::path(to).parent_path() / ".");
  return absl::OkStatus();
}

absl::Status ReplaceFile(const std::string& path, std::string_view bytes,
                         std::string_view draft_suffix) {
  const std::string draft = absl::StrCat(path, draft_suffix);
  absl::Status status = WriteFileDurably(draft, bytes);
  if (status.ok()) status = PublishFile(draft, path);
  if (!status.ok()) unlink(draft.c_str());
  return status;
}

}  // namespace lockstep
