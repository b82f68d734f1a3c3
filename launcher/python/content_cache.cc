#include "launcher/python/content_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <list>
#include <optional>
#include <set>

#include "core/base/hash.h"
#include "core/files/input_files.h"
#include "launcher/system/temporary_folder.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> CacheFolder() {
  for (const auto& [variable, inner] : {std::pair{"LOCKSTEP_CACHE", "prepared"},
                                        {"XDG_CACHE_HOME", "lockstep/prepared"},
                                        {"HOME", ".cache/lockstep/prepared"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / inner;
  }
  return std::nullopt;
}

// The entries are the user's data in another form, and a model trains on them, so nobody else may
// read or write them. The result is invalid if that does not hold.
Fd OpenPrivateFolder(const fs::path& path) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  mkdir(path.c_str(), S_IRWXU);
  Fd folder(open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  struct stat info = {};
  if (!folder.valid() || fstat(folder.get(), &info) != 0) return {};
  if (info.st_uid == geteuid() && (info.st_mode & (S_IRWXG | S_IRWXO)) == 0) return folder;
  std::cerr << "Note: the cache " << path.string()
            << " is not yours alone, so it is not used; remove it, or set LOCKSTEP_CACHE to a "
               "folder of your own\n";
  return {};
}

// The lock only saves work, so failing to get it is no error. A stop signal ends the wait.
Fd LockEntry(const std::string& entry) {
  Fd lock(open((entry + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    std::cerr << "Waiting for another process that prepares the same data\n";
    flock(lock.get(), LOCK_EX);
  }
  return lock;
}

// An entry is a seal and then the bytes. The seal covers the key, so that an entry cannot pass for
// another.
std::string SealOf(uint64_t key, uint64_t hash) { return FormatHash(key) + FormatHash(hash); }

// Gives where the entry's bytes start, if they are whole.
std::optional<size_t> VerifyEntry(uint64_t key, const InputFile& entry) {
  const size_t start = SealOf(0, 0).size();
  Hasher hasher;
  const auto add = [&](std::string_view bytes) {
    hasher.Add(bytes);
    return absl::OkStatus();
  };
  const bool is_whole = entry.size() >= start &&
                        entry.Stream(start, entry.size() - start, add).ok() &&
                        entry.ReadHead(start).value_or("") == SealOf(key, hasher.hash());
  return is_whole ? std::optional(start) : std::nullopt;
}

void SaveEntry(const std::string& entry, uint64_t key, std::string_view bytes) {
  const std::string seal = SealOf(key, HashBytes(bytes));
  const std::string draft = entry + ".partial";
  if (!WriteFileDurably(draft, std::array<std::string_view, 2>{seal, bytes}).ok() ||
      !PublishFile(draft, entry).ok()) {
    unlink(draft.c_str());
  }
}

constexpr const char* kFolderSeal = "seal";

absl::StatusOr<std::string> SealOfFolder(uint64_t key, const fs::path& folder) {
  std::set<fs::path> files;
  std::error_code ignored;
  for (const auto& entry : fs::recursive_directory_iterator(folder, ignored)) {
    if (entry.is_regular_file(ignored) && entry.path() != folder / kFolderSeal) files.insert(entry);
  }
  Hasher hasher;
  for (const fs::path& file : files) LS_TRY(AddFileToKey(file, hasher));
  return SealOf(key, hasher.hash());
}

}  // namespace

absl::Status AddFileToKey(const fs::path& file, Hasher& key) {
  LS_TRY_ASSIGN(const InputFile bytes, InputFiles().Open(file));
  key.Add(absl::StrCat(file.filename().string(), "/", bytes.size(), ":"));
  return bytes.Stream(0, bytes.size(), [&](std::string_view piece) {
    key.Add(piece);
    return absl::OkStatus();
  });
}

absl::StatusOr<fs::path> CachedFolder(uint64_t key,
                                      absl::FunctionRef<absl::Status(const fs::path&)> fill) {
  std::error_code ignored;
  if (const std::optional<fs::path> cache = CacheFolder();
      cache && OpenPrivateFolder(*cache).valid()) {
    fs::path folder = fs::absolute(*cache / FormatHash(key), ignored);
    const Fd lock = LockEntry(folder);
    const absl::StatusOr<std::string> seal = ReadFile(folder / kFolderSeal, 1 << 10);
    if (seal.ok() && seal == SealOfFolder(key, folder)) return folder;
    fs::remove_all(folder, ignored);
    if (fs::create_directory(folder, ignored)) {
      if (absl::Status filled = fill(folder); !filled.ok()) {
        fs::remove_all(folder, ignored);
        return filled;
      }
      LS_TRY_ASSIGN(const std::string fresh, SealOfFolder(key, folder));
      LS_TRY(WriteFileDurably(folder / kFolderSeal, fresh));
      return folder;
    }
  }
  static std::list<TemporaryFolder> kept;
  LS_TRY_ASSIGN(kept.emplace_back(), TemporaryFolder::Create(fs::temp_directory_path(ignored)));
  LS_TRY(fill(kept.back().path()));
  return kept.back().path();
}

absl::Status WriteCached(uint64_t key,
                         absl::FunctionRef<absl::StatusOr<std::shared_ptr<Mapping>>()> compute,
                         ByteSink write) {
  std::string entry;
  Fd lock;
  const std::optional<fs::path> path = CacheFolder();
  const Fd folder = path ? OpenPrivateFolder(*path) : Fd();
  if (folder.valid()) {
    // This names the folder that was checked, even if another is put in its place.
    entry = absl::StrCat("/proc/self/fd/", folder.get(), "/", FormatHash(key));
    lock = LockEntry(entry);
    if (const absl::StatusOr<InputFile> file = InputFiles().Open(entry); file.ok()) {
      if (const auto start = VerifyEntry(key, *file)) {
        absl::Status status = file->Stream(*start, file->size() - *start, write);
        if (!absl::IsDataLoss(status)) return status;
        return absl::UnavailableError(
            absl::StrCat((*path / FormatHash(key)).string(),
                         " changed while it was being read; run the command again"));
      }
    }
  }
  LS_TRY_ASSIGN(const std::shared_ptr<Mapping> result, compute());
  if (!entry.empty()) SaveEntry(entry, key, result->bytes());
  return write(result->bytes());
}

}  // namespace lockstep
