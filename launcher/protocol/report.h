#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_REPORT_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_REPORT_H_

#include <cstdint>
#include <string>

#include "core/base/status.h"

namespace lockstep {

// Something that one worker has to tell its launcher.
struct Report {
  enum class Kind {
    kCheckpoint,  // These three: `text` names a finished file or folder to publish, or
    kBest,        // `error` says why there is none.
    kModel,
    kDamaged,    // The checkpoint of `step`; `text` says how.
    kLoaded,     // No rank held a state, so the group has gone back to `step`.
    kNote,       // `text` is for the user.
    kProfile,    // `text` is for UnpackProfile.
    kFinding,    // `error` is a fault to warn of.
    kStopAsked,  // `text` is the signal.
  };

  Kind kind;
  int64_t step = 0;
  std::string text;
  absl::Status error;
};

std::string EncodeReport(const Report& report);
absl::StatusOr<Report> DecodeReport(std::string_view encoded);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_REPORT_H_
