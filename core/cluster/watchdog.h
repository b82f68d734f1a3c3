#ifndef LOCKSTEP_CORE_CLUSTER_WATCHDOG_H_
#define LOCKSTEP_CORE_CLUSTER_WATCHDOG_H_

#include <optional>
#include <span>
#include <string>

#include "core/cluster/member.h"

namespace lockstep {

// "waits in all_reduce of 8 float32 (collective 12)", or "is in evaluation".
std::string DescribeDoing(const RankStatus& status);

// Notices a group in which nothing moves although all heartbeats arrive. It reads no clock.
class Watchdog {
 public:
  explicit Watchdog(absl::Duration timeout) : timeout_(timeout) {}

  // Call it often, with each rank's latest status. Once in each stall, it returns who waits where
  // and for whom. A long gap between calls is taken for a pause of the whole job. Ranks that all
  // compute may take twice as long as they ever have, so a job with long steps is warned only once.
  std::optional<Failure> Look(std::span<const RankStatus> ranks, Instant now);

 private:
  absl::Duration timeout_;
  std::vector<RankStatus> seen_;
  Instant last_look_;
  absl::Duration quiet_;
  absl::Duration longest_work_;  // The longest that all ranks have computed and then moved on.
  bool has_told_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_WATCHDOG_H_
