#include "launcher/run/metrics_file.h"

#include <fcntl.h>
#include <unistd.h>

namespace lockstep {

absl::StatusOr<MetricsFile> MetricsFile::Open(const std::string& path) {
  MetricsFile metrics;
  metrics.file_ = Fd(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!metrics.file_.valid()) return SystemError("cannot create ", path);
  LS_TRY_ASSIGN(const auto earlier,
                At(path, Mapping::Create(metrics.file_, Mapping::Access::kRead)));
  const size_t whole = earlier->bytes().rfind('\n') + 1;  // 0 if there is no line end.
  if (whole < earlier->bytes().size() &&
      ftruncate(metrics.file_.get(), static_cast<off_t>(whole)) != 0) {
    return SystemError("cannot write ", path);
  }
  return metrics;
}

absl::Status MetricsFile::Append(const std::string& line) {
  absl::StrAppend(&held_, line, "\n");
  return Flush();
}

absl::Status MetricsFile::Sync() {
  LS_TRY(Flush());
  return fdatasync(file_.get()) == 0 ? absl::OkStatus() : SystemError("cannot write");
}

absl::Status MetricsFile::Flush() {
  while (!held_.empty()) {
    const ssize_t count = write(file_.get(), held_.data(), held_.size());
    if (count < 0 && errno != EINTR) return SystemError("cannot write");
    if (count > 0) held_.erase(0, count);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
