#include "core/state/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <vector>

#include "absl/time/clock.h"
#include "core/base/hash.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// How long a job waits for a rival that started at the same moment to give way.
constexpr absl::Duration kRivalTimeout = absl::Milliseconds(250);

// Gives the names of the files in `locks` that are locked, or with `locked` false, of the others.
absl::StatusOr<std::vector<std::string>> ListLockFiles(const fs::path& locks, bool locked = true) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(locks, error); entry != fs::end(entry);
       entry.increment(error)) {
    const absl::StatusOr<Fd> file = OpenForReading(entry->path());
    if (absl::IsNotFound(file.status())) continue;
    LS_TRY(file.status());
    const bool is_locked = flock(file->get(), LOCK_SH | LOCK_NB) != 0;
    if (is_locked && errno != EWOULDBLOCK) return SystemError("its files cannot be locked");
    if (is_locked == locked) names.push_back(entry->path().filename());
  }
  if (!error || error == std::errc::no_such_file_or_directory) return names;
  return absl::ErrnoToStatus(error.value(), "cannot read its locks");
}

}  // namespace

absl::StatusOr<bool> FolderLock::IsHeld(const fs::path& folder) {
  LS_TRY_ASSIGN(const auto names, ListLockFiles(folder / kName));
  return !names.empty();
}

FolderLock::FolderLock(Fd folder, uint64_t job)
    : folder_(std::move(folder)),
      job_(FormatHash(job)),
      name_(absl::StrCat(job_, "-", std::random_device()())) {}

FolderLock::~FolderLock() {
  file_ = Fd();  // NFS cannot remove a file that is open.
  if (locks_.valid()) unlinkat(locks_.get(), name_.c_str(), 0);
}

absl::StatusOr<std::unique_ptr<FolderLock>> FolderLock::Take(const fs::path& folder, uint64_t job) {
  Fd held(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!held.valid()) return SystemError("cannot open ", folder.string());
  std::unique_ptr<FolderLock> lock(new FolderLock(std::move(held), job));
  absl::Status taken = lock->Acquire();
  if (absl::IsAlreadyExists(taken)) return taken;
  LS_TRY(At(folder.string(), taken));
  return lock;
}

fs::path FolderLock::locks_path() const {
  return absl::StrCat("/proc/self/fd/", folder_.get(), "/", kName);
}

absl::Status FolderLock::Acquire() {
  if (mkdirat(folder_.get(), kName, 0777) != 0 && errno != EEXIST)
    return SystemError("cannot create ", kName);
  Fd locks(openat(folder_.get(), kName, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!locks.valid()) return SystemError("cannot open ", kName);
  Fd file(openat(locks.get(), name_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file.valid()) return SystemError("cannot create a file in ", kName);
  locks_ = std::move(locks);
  file_ = std::move(file);
  // Others lock this file only for a moment, to test it.
  if (TEMP_FAILURE_RETRY(flock(file_.get(), LOCK_EX)) != 0) {
    guard_ = SystemError("its files cannot be locked");
    return absl::OkStatus();
  }
  // Of two jobs that come at once, the one whose name sorts first waits for the other to go.
  const absl::Time deadline = absl::Now() + kRivalTimeout;
  while (true) {
    LS_TRY_ASSIGN(auto rivals, ListLockFiles(locks_path()));
    std::erase_if(rivals, [&](const std::string& name) { return name.starts_with(job_); });
    if (rivals.empty()) return absl::OkStatus();
    if (std::ranges::min(rivals) < job_ || absl::Now() > deadline) break;
    absl::SleepFor(kRivalTimeout / 10);
  }
  file_ = Fd();
  unlinkat(std::exchange(locks_, Fd()).get(), name_.c_str(), 0);
  return absl::AlreadyExistsError("another job holds the folder");
}

absl::Status FolderLock::Renew() {
  const fs::path locks = locks_path();
  if (IsFileAt(file_, locks / name_)) return absl::OkStatus();
  if (mkdirat(folder_.get(), kName, 0777) != 0) {
    if (errno == ENOENT || errno == ESTALE) return absl::NotFoundError("the folder is gone");
    // Any other trouble may pass, and is left for the writes to report.
    if (errno != EEXIST) return absl::OkStatus();
    // Another machine of this job may have made it again.
    const auto is_ours = [&](const std::string& name) { return name.starts_with(job_); };
    if (!IsFileAt(locks_, locks) &&
        std::ranges::none_of(ListLockFiles(locks).value_or(std::vector<std::string>()), is_ours)) {
      return absl::AlreadyExistsError("another job has had the folder");
    }
  }
  const absl::Status taken = Acquire();
  return absl::IsAlreadyExists(taken) ? taken : absl::OkStatus();
}

void FolderLock::RemoveDeadFiles() const {
  const auto names = ListLockFiles(locks_path(), /*locked=*/false);
  if (!names.ok()) return;
  for (const std::string& name : *names) {
    if (name != name_) unlinkat(locks_.get(), name.c_str(), 0);
  }
}

bool IsFileAt(const Fd& file, const fs::path& path) {
  struct stat held{};
  struct stat named{};
  return fstat(file.get(), &held) == 0 && stat(path.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

}  // namespace lockstep
