#ifndef LOCKSTEP_LAUNCHER_SYSTEM_LOG_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_LOG_H_

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "launcher/system/printable.h"

namespace lockstep {

// Writes a timestamped line to standard error, which in a worker is the log file.
template <typename... Parts>
void Log(const Parts&... parts) {
  std::cerr << absl::StrCat(absl::FormatTime("%FT%H:%M:%E3SZ ", absl::Now(), absl::UTCTimeZone()),
                            OneLine(absl::StrCat(parts...)), "\n");
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_LOG_H_
