#include "core/state/output_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>

#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "core/base/hash.h"
#include "core/base/passing_error.h"
#include "core/state/checkpoint_directory.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Some network file systems take only 32-bit offsets in locks.
constexpr off_t kLockBytes = 1 << 30;
// How long a job waits for a rival that started at the same moment to give way.
constexpr absl::Duration kRivalTimeout = absl::Milliseconds(250);

// Whether anyone else has a lock on those bytes. A `count` of 0 reaches to the end.
absl::StatusOr<bool> IsLockedByOthers(const Fd& file, off_t first, off_t count) {
  struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = first, .l_len = count};
  if (fcntl(file.get(), F_OFD_GETLK, &range) != 0) return SystemError("it cannot be locked");
  return range.l_type != F_UNLCK;
}

// Gives false if another job has the lock. Of two that come at once, the lower byte wins.
absl::StatusOr<bool> LockByte(const Fd& file, off_t byte) {
  struct flock range = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  if (fcntl(file.get(), F_OFD_SETLK, &range) != 0) {
    if (errno == EAGAIN || errno == EACCES) return false;
    return SystemError("it cannot be locked");
  }
  const absl::Time deadline = absl::Now() + kRivalTimeout;
  do {
    LS_TRY_ASSIGN(const bool is_below, IsLockedByOthers(file, 0, byte));
    LS_TRY_ASSIGN(const bool is_above, IsLockedByOthers(file, byte + 1, 0));
    if (is_below || !is_above) return !is_below;
    absl::SleepFor(kRivalTimeout / 10);
  } while (absl::Now() < deadline);
  return false;
}

// A shared lock needs only read access, so it does not matter which user has made the file.
Fd OpenLockFile(const Fd& folder, int flags) {
  return Fd(openat(folder.get(), OutputFolder::kLockFile, flags | O_RDONLY | O_CLOEXEC, 0666));
}

// The places for a rescue folder, with those that last longest first.
std::vector<fs::path> RescueParents(const fs::path& origin) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value != nullptr ? value : "");
  };
  if (const fs::path chosen = variable("LOCKSTEP_RESCUE_DIR"); !chosen.empty()) return {chosen};
  return {origin.parent_path(), variable("HOME"), "/var/tmp",
          variable("TMPDIR"),   "/tmp",           "/dev/shm"};
}

}  // namespace

absl::StatusOr<bool> OutputFolder::IsInUse(const fs::path& folder) {
  const absl::StatusOr<Fd> file = OpenForReading(folder / kLockFile);
  if (absl::IsNotFound(file.status())) return false;
  LS_TRY(file.status());
  return At(folder.string(), IsLockedByOthers(*file, 0, 0));
}

absl::Status OutputFolder::Lock(std::optional<int64_t> job_id) {
  if (current_.valid()) return absl::OkStatus();
  std::error_code error;
  fs::create_directories(given_, error);
  if (error) {
    return FileError(error, "cannot create the folder " + given_.string(),
                     "; choose another output folder");
  }
  const uint64_t id = job_id ? HashBytes(absl::StrCat(*job_id)) : std::random_device()();
  byte_ = 1 + static_cast<off_t>(id % kLockBytes);
  LS_TRY_ASSIGN(home_, Take(given_));
  const fs::path process = fs::canonical("/proc/self", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read /proc/self");
  current_ = Fd(fcntl(home_.folder.get(), F_DUPFD_CLOEXEC, 0));
  if (!current_.valid()) return SystemError("cannot open ", given_.string());
  path_ = process / "fd" / absl::StrCat(current_.get());
  origin_ = fs::read_symlink(path_, error);
  return absl::OkStatus();
}

absl::StatusOr<OutputFolder::Place> OutputFolder::Take(const fs::path& folder) {
  Place place = {Fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC))};
  if (!place.folder.valid()) return SystemError("cannot open ", folder.string());
  place.lock = OpenLockFile(place.folder, O_CREAT);
  if (!place.lock.valid()) return SystemError("cannot create ", (folder / kLockFile).string());
  const absl::StatusOr<bool> is_ours = LockByte(place.lock, byte_);
  if (!is_ours.value_or(true))
    return Invalid("another job is running in ", folder.string(), "; choose another output folder");
  if (!is_ours.ok()) {
    lock_warning_ = absl::StrCat("nothing keeps a second job out of ", folder.string(), ", as ",
                                 is_ours.status().message());
  }
  return place;
}

fs::path OutputFolder::name() const {
  if (!current_.valid() || IsFileAt(current_, given_)) return given_;
  std::error_code ignored;
  const fs::path now = fs::read_symlink(path_, ignored);
  return IsFileAt(current_, now) ? now : given_;
}

std::string OutputFolder::Show(std::string_view text) const {
  if (!current_.valid()) return std::string(text);
  return absl::StrReplaceAll(
      text, {{(path_ / "").string(), (name() / "").string()}, {path_.string(), name().string()}});
}

absl::Status OutputFolder::Show(const absl::Status& status) const {
  return ReplacePath(status, std::string(status.message()), Show(status.message()));
}

absl::Status OutputFolder::CheckIsHeld() {
  if (trial_ || !current_.valid() || IsFileAt(home_.lock, path_ / kLockFile))
    return absl::OkStatus();
  Fd lock = OpenLockFile(home_.folder, O_CREAT | O_EXCL);
  const int error = lock.valid() ? 0 : errno;
  if (error == ENOENT || error == ESTALE)
    return absl::NotFoundError(given_.string() + " has been deleted");
  // Any other trouble may pass, and is left for the writes to report.
  if (error != 0 && error != EEXIST) return absl::OkStatus();
  if (error == EEXIST) lock = OpenLockFile(home_.folder, 0);
  // Another machine of this job may have made the new file.
  if ((error == 0 || IsLockedByOthers(lock, byte_, 1).value_or(false)) &&
      LockByte(lock, byte_).value_or(true)) {
    home_.lock = std::move(lock);
    return absl::OkStatus();
  }
  return absl::AlreadyExistsError("another job has taken " + name().string());
}

void OutputFolder::Remember(const char* file) {
  absl::StatusOr<Fd> opened = OpenForReading(path_ / file);
  if (!opened.ok()) return;
  remembered_name_ = file;
  remembered_ = *std::move(opened);
}

absl::Status OutputFolder::Restore() {
  if (!remembered_.valid() || IsTaken(path_ / remembered_name_)) return absl::OkStatus();
  absl::Status copied = CopyOpenFile(remembered_, path_ / remembered_name_);
  if (absl::IsDataLoss(copied)) remembered_ = Fd();
  return copied;
}

void OutputFolder::Enter(const Place& place) const {
  PCHECK(dup3(place.folder.get(), current_.get(), O_CLOEXEC) >= 0);
}

bool OutputFolder::TryElsewhere() {
  const std::vector<fs::path> parents = RescueParents(origin_);
  while (next_parent_ < parents.size()) {
    const fs::path& parent = parents[next_parent_++];
    std::string folder = parent / (origin_.filename().string().substr(0, 200) + ".rescued-XXXXXX");
    if (parent.empty() || mkdtemp(folder.data()) == nullptr) continue;
    tried_.emplace_back(folder);
    absl::StatusOr<Place> place = Take(folder);
    if (!place.ok()) continue;
    Enter(trial_.emplace(*std::move(place)));
    return true;
  }
  return false;
}

void OutputFolder::Settle() {
  if (trial_) {
    home_ = *std::exchange(trial_, std::nullopt);
    tried_.pop_back();
    is_rescued_ = true;
  }
  std::error_code ignored;
  for (const fs::path& folder : std::exchange(tried_, {})) fs::remove_all(folder, ignored);
  next_parent_ = 0;
}

void OutputFolder::GoBack() {
  if (std::exchange(trial_, std::nullopt)) Enter(home_);
}

std::vector<fs::path> OutputFolder::ForgetTrials(const char* file) {
  GoBack();
  const auto kept = std::ranges::partition(
      tried_, [&](const fs::path& folder) { return !Exists(folder / file); });
  std::vector<fs::path> folders(kept.begin(), kept.end());
  tried_.erase(kept.begin(), kept.end());
  Settle();
  return folders;
}

absl::Status CopyOpenFile(const Fd& source, const fs::path& path) {
  const std::string draft = absl::StrCat(path.string(), kUnfinished);
  const auto copy = [&]() -> absl::Status {
    const Fd target(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!target.valid()) return SystemError("cannot create ", path.string());
    // The source is not mapped, as a failing disk would then kill the process.
    std::string block(1 << 20, '\0');
    for (off_t at = 0;;) {
      const ssize_t count = TEMP_FAILURE_RETRY(pread(source.get(), block.data(), block.size(), at));
      if (count == 0) break;
      if (count < 0) {
        return absl::DataLossError(
            SystemError(path.filename().string(), " can no longer be read").message());
      }
      LS_TRY(At(path.string(), WriteAll(target, std::string_view(block).substr(0, count))));
      at += count;
    }
    if (fsync(target.get()) != 0) return SystemError("cannot write ", path.string());
    return PublishFile(draft, path);
  };
  absl::Status copied = copy();
  if (!copied.ok()) unlink(draft.c_str());
  return copied;
}

bool IsFileAt(const Fd& file, const fs::path& path) {
  struct stat held{};
  struct stat named{};
  return fstat(file.get(), &held) == 0 && stat(path.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

absl::Status ReplacePath(const absl::Status& status, const std::string& from,
                         const std::string& to) {
  if (status.ok()) return status;
  absl::Status shown(status.code(), absl::StrReplaceAll(status.message(), {{from, to}}));
  status.ForEachPayload([&](auto key, const auto& payload) { shown.SetPayload(key, payload); });
  return shown;
}

}  // namespace lockstep
