#ifndef LOCKSTEP_CORE_CLUSTER_ROUND_STATE_H_
#define LOCKSTEP_CORE_CLUSTER_ROUND_STATE_H_

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "core/cluster/machine.h"
#include "core/cluster/watchdog.h"

namespace lockstep {

// Gives the time of day, which only stamps events. All timeouts use Instant.
using WallClock = std::function<absl::Time()>;

// The coordinator's state of one round: the workers' membership, what each worker is doing, and the
// events that the launchers have yet to receive.
class RoundState {
 public:
  RoundState(const MembershipOptions& options, WallClock wall_clock, Instant now)
      : heartbeat_timeout_(options.heartbeat_timeout),
        wall_clock_(std::move(wall_clock)),
        membership_(options, now),
        watchdog_(options.stall_timeout) {}

  Membership& membership() { return membership_; }
  const std::vector<Member>& group() const { return group_; }  // The latest group, by rank.
  absl::Duration HeartbeatPeriod() const;

  // An error is the answer for the worker, as from Membership::Heartbeat.
  absl::Status Heartbeat(const Member& member, const RankStatus& status, Instant now);
  // Applies the timeouts and looks for a stall. See Membership::Tick.
  void Tick(Instant now, const std::set<int64_t>& silent_nodes);
  std::vector<RankInfo> DescribeRanks(Instant now);

  // Turns the membership's decisions into events. Returns whether there were any, or the group's
  // health has changed.
  bool PublishDecisions(Instant now);
  // Announces a fault that the membership does not know of.
  void PublishLoss(const Failure& loss);

  // Events are numbered from 0.
  int64_t event_count() const { return forgotten_ + std::ssize(events_); }
  std::vector<ClusterEvent> EventsFrom(int64_t first) const;
  void ForgetEventsBefore(int64_t first);

 private:
  struct LastHeartbeat {
    RankStatus status;
    Instant at;
  };

  absl::Duration heartbeat_timeout_;
  WallClock wall_clock_;
  Membership membership_;
  Watchdog watchdog_;
  std::vector<Member> group_;
  std::map<WorkerId, LastHeartbeat> heard_;
  bool was_healthy_ = false;
  bool has_told_of_silence_ = false;
  std::deque<ClusterEvent> events_;
  int64_t forgotten_ = 0;  // The number of the first of `events_`.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ROUND_STATE_H_
