#ifndef LOCKSTEP_CORE_BASE_PASSING_ERROR_H_
#define LOCKSTEP_CORE_BASE_PASSING_ERROR_H_

#include <string_view>
#include <system_error>

#include "core/base/status.h"

namespace lockstep {

// Whether the error comes from the system or a peer, so that the same command may succeed later.
// EIO, ESTALE, EMFILE and ENOSPC are such errors. All others need the user to change something.
inline bool MayPass(const absl::Status& error) {
  using enum absl::StatusCode;
  const absl::StatusCode code = error.code();
  return code == kUnavailable || code == kDeadlineExceeded || code == kCancelled ||
         code == kAborted || code == kResourceExhausted || code == kUnknown || code == kInternal;
}

// Returns an error of std::filesystem as "<what>: <its text>". Unless it may pass, it is
// INVALID_ARGUMENT and ends in `advice`.
inline absl::Status FileError(std::error_code error, std::string_view what,
                              std::string_view advice = "") {
  absl::Status status = absl::ErrnoToStatus(error.value(), what);
  if (MayPass(status) && error != std::errc::too_many_symbolic_link_levels) return status;
  return Invalid(status.message(), advice);
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_PASSING_ERROR_H_
