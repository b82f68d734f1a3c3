// Marks an error as a finding of one of the checks, under the name that the metrics give it.

#ifndef LOCKSTEP_CORE_BASE_FAULT_H_
#define LOCKSTEP_CORE_BASE_FAULT_H_

#include <string>
#include <string_view>

#include "absl/strings/cord.h"
#include "core/base/status.h"

namespace lockstep {

namespace fault {
inline constexpr const char* kBadCheckpoint = "bad_checkpoint";
inline constexpr const char* kBadLink = "bad_link";
inline constexpr const char* kBadReduction = "bad_reduction";
inline constexpr const char* kCollectiveMismatch = "collective_mismatch";
inline constexpr const char* kNonFinite = "nonfinite";
inline constexpr const char* kRankLost = "rank_lost";
inline constexpr const char* kReplicaMismatch = "replica_mismatch";
inline constexpr const char* kStall = "stall";

inline constexpr std::string_view kPayloadKey = "lockstep/fault";
}  // namespace fault

inline absl::Status AsFault(std::string_view kind, absl::Status status) {
  if (!kind.empty()) status.SetPayload(fault::kPayloadKey, absl::Cord(kind));
  return status;
}

// Empty if the error is not marked.
inline std::string FaultKindOf(const absl::Status& status) {
  return std::string(status.GetPayload(fault::kPayloadKey).value_or(absl::Cord()));
}

template <typename... Parts>
absl::Status NonFinite(const Parts&... parts) {
  return AsFault(fault::kNonFinite, absl::OutOfRangeError(absl::StrCat(parts...)));
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_FAULT_H_
