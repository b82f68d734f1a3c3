// Marks an error as a finding of one of the checks, under the name that the metrics give it.

#ifndef LOCKSTEP_CORE_BASE_FAULT_H_
#define LOCKSTEP_CORE_BASE_FAULT_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

namespace fault {
inline constexpr const char* kBadCheckpoint = "bad_checkpoint";
inline constexpr const char* kBadCompute = "bad_compute";
inline constexpr const char* kBadLink = "bad_link";
inline constexpr const char* kBadReduction = "bad_reduction";
inline constexpr const char* kChangedData = "changed_data";
inline constexpr const char* kCollectiveMismatch = "collective_mismatch";
inline constexpr const char* kCutLink = "cut_link";
inline constexpr const char* kNonFinite = "nonfinite";
inline constexpr const char* kRankLost = "rank_lost";
inline constexpr const char* kReplicaMismatch = "replica_mismatch";
inline constexpr const char* kStall = "stall";
}  // namespace fault

// With `ranks`, the message must name them itself.
absl::Status AsFault(std::string_view kind, absl::Status status, std::span<const int> ranks = {});

// Empty if the error is not marked so.
std::string FaultKindOf(const absl::Status& status);
std::vector<int> FaultRanksOf(const absl::Status& status);

template <typename... Parts>
absl::Status NonFinite(const Parts&... parts) {
  return AsFault(fault::kNonFinite, absl::OutOfRangeError(absl::StrCat(parts...)));
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_FAULT_H_
