#ifndef LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_
#define LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_

#include <functional>
#include <string>
#include <string_view>

#include "core/base/file.h"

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

// A GrowingFile of lines.
class MetricsFile {
 public:
  // Cuts off a last line that a killed run left unfinished.
  static absl::StatusOr<MetricsFile> Open(const std::string& path);

  // Fails if anything is still being held.
  absl::Status Append(const std::string& line);
  absl::Status Sync();

  // Searches the lines on the disk. The result is empty if none matches.
  std::string FindLast(const std::function<bool(const std::string&)>& matches) const;
  // Leaves only whole lines in the file. Gives the number of those that it could not write.
  int64_t Close();

 private:
  absl::Status CutUnfinishedLine();

  GrowingFile file_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_
