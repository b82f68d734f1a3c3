#include "core/state/output_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>

#include "absl/strings/str_replace.h"
#include "core/base/passing_error.h"
#include "core/state/checkpoint_directory.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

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

absl::Status OutputFolder::Lock(std::optional<int64_t> job_id) {
  if (current_.valid()) return absl::OkStatus();
  std::error_code error;
  fs::create_directories(given_, error);
  if (error) {
    return FileError(error, "cannot create the folder " + given_.string(),
                     "; choose another output folder");
  }
  job_ = job_id ? *job_id : std::random_device()();
  auto lock = FolderLock::Take(given_, job_);
  if (absl::IsAlreadyExists(lock.status()))
    return Invalid("another job is running in ", given_.string(), "; choose another output folder");
  LS_TRY_ASSIGN(home_, std::move(lock));
  if (!home_->guard().ok()) {
    lock_warning_ = absl::StrCat("nothing keeps a second job out of ", given_.string(), ", as ",
                                 home_->guard().message());
  }
  const fs::path process = fs::canonical("/proc/self", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read /proc/self");
  current_ = Fd(fcntl(home_->folder().get(), F_DUPFD_CLOEXEC, 0));
  if (!current_.valid()) return SystemError("cannot open ", given_.string());
  path_ = process / "fd" / absl::StrCat(current_.get());
  origin_ = fs::read_symlink(path_, error);
  return absl::OkStatus();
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
  absl::Status held = trial_ || !home_ ? absl::OkStatus() : home_->Renew();
  if (held.ok()) return held;
  return {held.code(), absl::IsNotFound(held) ? given_.string() + " has been deleted"
                                              : "another job has taken " + name().string()};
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

void OutputFolder::Enter(const FolderLock& place) const {
  PCHECK(dup3(place.folder().get(), current_.get(), O_CLOEXEC) >= 0);
}

bool OutputFolder::TryElsewhere() {
  const std::vector<fs::path> parents = RescueParents(origin_);
  while (next_parent_ < parents.size()) {
    const fs::path& parent = parents[next_parent_++];
    std::string folder = parent / (origin_.filename().string().substr(0, 200) + ".rescued-XXXXXX");
    if (parent.empty() || mkdtemp(folder.data()) == nullptr) continue;
    tried_.emplace_back(folder);
    auto place = FolderLock::Take(folder, job_);
    if (!place.ok()) continue;
    trial_ = *std::move(place);
    Enter(*trial_);
    return true;
  }
  return false;
}

void OutputFolder::Settle() {
  if (trial_) {
    home_ = std::move(trial_);
    tried_.pop_back();
    is_rescued_ = true;
  }
  std::error_code ignored;
  for (const fs::path& folder : std::exchange(tried_, {})) fs::remove_all(folder, ignored);
  next_parent_ = 0;
  if (home_) home_->RemoveDeadFiles();
}

void OutputFolder::GoBack() {
  if (std::exchange(trial_, nullptr)) Enter(*home_);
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

absl::Status ReplacePath(const absl::Status& status, const std::string& from,
                         const std::string& to) {
  if (status.ok()) return status;
  absl::Status shown(status.code(), absl::StrReplaceAll(status.message(), {{from, to}}));
  status.ForEachPayload([&](auto key, const auto& payload) { shown.SetPayload(key, payload); });
  return shown;
}

}  // namespace lockstep
