// Only for this folder's sources.

#ifndef LOCKSTEP_CORE_CLUSTER_ROUND_STATE_H_
#define LOCKSTEP_CORE_CLUSTER_ROUND_STATE_H_

#include <deque>
#include <map>
#include <set>

#include "core/cluster/machine.h"
#include "core/cluster/watchdog.h"
#include "proto/coordinator.pb.h"

namespace lockstep {

// One round at the coordinator: its workers' membership, what they are doing, and the news of it.
class RoundState {
 public:
  RoundState(const MembershipOptions& options, Instant now)
      : heartbeat_timeout_(options.heartbeat_timeout),
        membership_(options, now),
        watchdog_(options.stall_timeout) {}

  Membership& membership() { return membership_; }
  const std::vector<Member>& group() const { return group_; }  // The latest, by rank.
  absl::Duration HeartbeatPeriod() const;

  absl::Status Hear(const v1::Progress& progress, Instant now);
  void Tick(Instant now, const std::set<int64_t>& silent_nodes);
  void Describe(v1::StatusReply& reply, Instant now);

  // Turns the membership's decisions into news. True if there were any, or the group has ended.
  bool Collect(Instant now);
  void Publish(const ClusterEvent& events);

  // ClusterEvent is numbered from 0.
  int64_t event_count() const { return forgotten_ + std::ssize(events_); }
  void CopyEvents(int64_t first, v1::PollReply& reply) const;
  void ForgetEventsBefore(int64_t first);

 private:
  struct Heard {
    RankStatus status;
    Instant at;
  };

  absl::Duration heartbeat_timeout_;
  Membership membership_;
  Watchdog watchdog_;
  std::vector<Member> group_;
  std::map<WorkerId, Heard> heard_;
  bool was_whole_ = false;
  std::deque<v1::ClusterEvent> events_;
  int64_t forgotten_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ROUND_STATE_H_
