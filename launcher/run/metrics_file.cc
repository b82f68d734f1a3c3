#include "launcher/run/metrics_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

namespace lockstep {

absl::StatusOr<MetricsFile> MetricsFile::Open(const std::string& path) {
  MetricsFile metrics;
  metrics.file_ = Fd(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!metrics.file_.valid()) return SystemError("cannot create ", path);
  LS_TRY(At(path, metrics.CutUnfinishedLine()));
  return metrics;
}

absl::Status MetricsFile::CutUnfinishedLine() {
  LS_TRY_ASSIGN(const auto text, Mapping::Create(file_, Mapping::Access::kRead));
  const size_t whole = text->bytes().rfind('\n') + 1;  // 0 if there is no line end.
  if (whole == text->bytes().size() || ftruncate(file_.get(), static_cast<off_t>(whole)) == 0) {
    return absl::OkStatus();
  }
  return SystemError("cannot write");
}

std::string MetricsFile::FindLast(const std::function<bool(const std::string&)>& matches) const {
  const auto file = Mapping::Create(file_, Mapping::Access::kRead);
  for (std::string_view text = file.ok() ? (*file)->bytes() : ""; !text.empty();) {
    text.remove_suffix(1);
    std::string line(text.substr(text.rfind('\n') + 1));
    if (matches(line)) return line;
    text.remove_suffix(line.size());
  }
  return "";
}

int64_t MetricsFile::Close() {
  if (!Flush().ok()) CutUnfinishedLine().IgnoreError();
  file_ = Fd();
  return std::ranges::count(held_, '\n');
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
