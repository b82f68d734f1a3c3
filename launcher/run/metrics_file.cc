#include "launcher/run/metrics_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "core/state/folder_lock.h"
#include "core/state/output_folder.h"

namespace lockstep {

absl::Status GrowingFile::Open(const std::string& path) {
  file_ = Fd(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  return file_.valid() ? absl::OkStatus() : SystemError("cannot create ", path);
}

absl::Status GrowingFile::Flush() {
  while (!held_.empty()) {
    const ssize_t count = write(file_.get(), held_.data(), held_.size());
    if (count < 0 && errno != EINTR) return SystemError("cannot write");
    if (count > 0) held_.erase(0, count);
  }
  return absl::OkStatus();
}

absl::Status GrowingFile::Sync() {
  LS_TRY(Flush());
  return fdatasync(file_.get()) == 0 ? absl::OkStatus() : SystemError("cannot write");
}

absl::StatusOr<MetricsFile> MetricsFile::Open(const std::string& path) {
  MetricsFile metrics;
  LS_TRY(metrics.file_.Open(path));
  LS_TRY(At(path, metrics.CutUnfinishedLine()));
  return metrics;
}

absl::Status MetricsFile::CutUnfinishedLine() {
  LS_TRY_ASSIGN(const auto text, Mapping::Create(file_.descriptor(), Mapping::Access::kRead));
  const size_t whole = text->bytes().rfind('\n') + 1;  // 0 if there is no line end.
  if (whole == text->bytes().size() ||
      ftruncate(file_.descriptor().get(), static_cast<off_t>(whole)) == 0) {
    return absl::OkStatus();
  }
  return SystemError("cannot write");
}

absl::Status MetricsFile::MoveTo(const std::string& path) {
  if (IsFileAt(file_.descriptor(), path)) return absl::OkStatus();
  if (!file_.descriptor().valid()) return file_.Open(path);
  const absl::Status copied = CopyOpenFile(file_.descriptor(), path);
  if (!absl::IsDataLoss(copied)) LS_TRY(copied);  // The lines that are held are still worth having.
  return file_.Open(path);
}

std::optional<RunEvent> MetricsFile::FindLast(EventFilter matches) const {
  const auto file = Mapping::Create(file_.descriptor(), Mapping::Access::kRead);
  return FindLastEvent(file.ok() ? (*file)->bytes() : "", matches);
}

std::optional<RunEvent> FindLastEvent(std::string_view text, EventFilter matches) {
  for (text = text.substr(0, text.rfind('\n') + 1); !text.empty();) {
    text.remove_suffix(1);
    const std::string line(text.substr(text.rfind('\n') + 1));
    if (std::optional<RunEvent> event = ParseEvent(line); event && matches(*event)) return event;
    text.remove_suffix(line.size());
  }
  return std::nullopt;
}

int64_t MetricsFile::Close() {
  if (!file_.Flush().ok()) CutUnfinishedLine().IgnoreError();
  return std::ranges::count(std::exchange(file_, {}).held(), '\n');
}

absl::Status MetricsFile::Append(const std::string& line) {
  file_.Add(line);
  file_.Add("\n");
  return file_.Flush();
}

absl::Status MetricsFile::Sync() { return file_.Sync(); }

}  // namespace lockstep
