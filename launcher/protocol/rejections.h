// The words for communicators that fail.

#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_REJECTIONS_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_REJECTIONS_H_

#include <string>

#include "core/base/fault.h"

namespace lockstep {

// The same finding with another message.
inline absl::Status Reworded(const absl::Status& finding, const std::string& message) {
  return AsFault(FaultKindOf(finding), absl::DataLossError(message), FaultRanksOf(finding));
}

// `rejections` starts as OK, and becomes one fault that names every communicator that failed.
inline void AddRejection(absl::Status& rejections, const std::string& communicator,
                         const absl::Status& flaw) {
  const std::string text =
      absl::StrCat("communicator ", communicator, " failed its check: ", flaw.message());
  rejections = rejections.ok()
                   ? Reworded(flaw, text)
                   : Reworded(rejections, absl::StrCat(rejections.message(), "; ", text));
}

// For when there is none to fall back to.
inline absl::Status GiveUp(const absl::Status& finding, std::string_view why,
                           bool communicator_is_named) {
  return Reworded(
      finding,
      absl::StrCat(
          finding.message(), why,
          communicator_is_named
              ? "; set cluster.communicator: auto to fall back to another, or run `lockstep doctor`"
              : "; no other communicator is left, so run `lockstep doctor`"));
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_REJECTIONS_H_
