// Helpers for making and passing on errors that can be survived.

#ifndef LOCKSTEP_CORE_BASE_STATUS_H_
#define LOCKSTEP_CORE_BASE_STATUS_H_

#include <cerrno>
#include <string_view>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

// Returns from the enclosing function if `expression` gives an error.
#define LS_TRY(expression)                                                        \
  do {                                                                            \
    if (absl::Status ls_status = (expression); !ls_status.ok()) return ls_status; \
  } while (false)

// Like LS_TRY, for a StatusOr. On success the value goes to `target`, which may be a declaration.
#define LS_TRY_ASSIGN(target, expression) \
  LS_TRY_ASSIGN_IMPL(LS_CONCAT(ls_result_, __LINE__), target, expression)
// NOLINTBEGIN(bugprone-macro-parentheses)
#define LS_TRY_ASSIGN_IMPL(result, target, expression) \
  auto result = (expression);                          \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define LS_CONCAT(a, b) LS_CONCAT_IMPL(a, b)
#define LS_CONCAT_IMPL(a, b) a##b

namespace lockstep {

// Returns an INVALID_ARGUMENT error, which means that the user's input is wrong.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Returns the error of the system call that just failed, as "<what>: <errno's text>".
template <typename... Parts>
absl::Status SystemError(const Parts&... what) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat(what...));
}

// Puts "<place>: " before an error's message. Success and an empty place change nothing.
inline absl::Status At(std::string_view place, const absl::Status& status) {
  if (status.ok() || place.empty()) return status;
  absl::Status placed(status.code(), absl::StrCat(place, ": ", status.message()));
  status.ForEachPayload([&](auto key, const auto& payload) { placed.SetPayload(key, payload); });
  return placed;
}

template <typename T>
absl::StatusOr<T> At(std::string_view place, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return At(place, result.status());
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_STATUS_H_
