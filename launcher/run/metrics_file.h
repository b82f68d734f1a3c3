#ifndef LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_
#define LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "core/base/file.h"
#include "launcher/protocol/events.h"

namespace lockstep {

// A file that is only appended to, while others read it. What does not fit on the disk is held,
// and written when there is room again.
class GrowingFile {
 public:
  // Creates the file if need be. Add may be called before this.
  absl::Status Open(const std::string& path);

  void Add(std::string_view bytes) { held_.append(bytes); }
  // Fails if anything is still being held.
  absl::Status Flush();
  // Flushes, and waits until the bytes are on the disk.
  absl::Status Sync();

  const Fd& descriptor() const { return file_; }
  const std::string& held() const { return held_; }

 private:
  Fd file_;
  std::string held_;
};

using EventFilter = absl::FunctionRef<bool(const RunEvent&)>;
// Searches the whole lines of a metrics.jsonl from its end.
std::optional<RunEvent> FindLastEvent(std::string_view text, EventFilter matches);

// A GrowingFile of lines.
class MetricsFile {
 public:
  // Cuts off a last line that a killed run left unfinished.
  static absl::StatusOr<MetricsFile> Open(const std::string& path);

  // Fails if anything is still being held.
  absl::Status Append(const std::string& line);
  absl::Status Sync();

  // Goes on in a copy at `path`, unless the file is there already.
  absl::Status MoveTo(const std::string& path);

  // Searches the lines on the disk.
  std::optional<RunEvent> FindLast(EventFilter matches) const;
  // Leaves only whole lines in the file. Gives the number of those that it could not write.
  int64_t Close();

 private:
  absl::Status CutUnfinishedLine();

  GrowingFile file_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_
