#ifndef LOCKSTEP_CORE_BASE_PASSING_ERROR_H_
#define LOCKSTEP_CORE_BASE_PASSING_ERROR_H_

#include "absl/status/status.h"

namespace lockstep {

// Whether the error comes from the system or a peer, so that the same command may succeed later.
// EIO, ESTALE, EMFILE and ENOSPC are such errors. All others need the user to change something.
inline bool MayPass(const absl::Status& error) {
  using enum absl::StatusCode;
  const absl::StatusCode code = error.code();
  return code == kUnavailable || code == kDeadlineExceeded || code == kCancelled ||
         code == kAborted || code == kResourceExhausted || code == kUnknown || code == kInternal;
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_PASSING_ERROR_H_
