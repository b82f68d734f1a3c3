#ifndef LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_
#define LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_

#include <functional>
#include <string>

#include "core/base/file.h"

namespace lockstep {

// Appends lines, and writes them through so that a reader sees them at once. What does not fit on
// the disk is held, and written when there is room again.
class MetricsFile {
 public:
  // Cuts off a last line that a killed run left unfinished.
  static absl::StatusOr<MetricsFile> Open(const std::string& path);

  // An error if anything is still being held.
  absl::Status Append(const std::string& line);
  absl::Status Sync();

  // Of the lines on the disk; empty if none matches.
  std::string FindLast(const std::function<bool(const std::string&)>& matches) const;
  // Leaves only whole lines in the file. Gives the number of those that it could not write.
  int64_t Close();

 private:
  absl::Status Flush();
  absl::Status CutUnfinishedLine();

  Fd file_;
  std::string held_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_METRICS_FILE_H_
