#include "core/cluster/round_state.h"

#include "core/cluster/event_wire.h"

namespace lockstep {

// Large groups beat more slowly, to keep to about 1,000 calls a second.
absl::Duration RoundState::HeartbeatPeriod() const {
  return std::min(heartbeat_timeout_ / 5, absl::Milliseconds(std::max<size_t>(200, heard_.size())));
}

absl::Status RoundState::Hear(const v1::Progress& progress, Instant now) {
  const Member member = wire::Decode(progress.worker());
  LS_TRY(membership_.Heartbeat(member, progress.doing().step(), now));
  heard_[member.id] = {wire::Decode(progress.doing()), now};
  return absl::OkStatus();
}

void RoundState::Tick(Instant now, const std::set<int64_t>& silent_nodes) {
  membership_.Tick(now, silent_nodes);
  Collect(now);
  std::vector<RankStatus> ranks;
  ranks.reserve(group_.size());
  for (const Member& member : group_) ranks.push_back(heard_[member.id].status);
  if (auto stall = watchdog_.Look(ranks, now))
    Publish({absl::Now(), ClusterEvent::Stall{*std::move(stall)}});
}

void RoundState::Describe(v1::StatusReply& reply, Instant now) {
  for (const Member& member : group_) {
    v1::StatusReply::Rank& rank = *reply.add_ranks();
    *rank.mutable_worker() = wire::Encode(member);
    *rank.mutable_doing() = wire::Encode(heard_[member.id].status);
    rank.set_silent_seconds(absl::ToDoubleSeconds(now - heard_[member.id].at));
  }
}

bool RoundState::Collect(Instant now) {
  const std::vector<Decision> decisions = membership_.TakeDecisions();
  for (const Decision& decision : decisions) {
    if (const auto* formed = std::get_if<decision::Formed>(&decision.what))
      group_ = formed->members;
    std::visit([&](const auto& what) { Publish({absl::Now() - (now - decision.at), what}); },
               decision.what);
  }
  const bool is_whole = membership_.HealthOf(membership_.generation()).ok();
  return std::exchange(was_whole_, is_whole) != is_whole || !decisions.empty();
}

void RoundState::Publish(const ClusterEvent& events) { events_.push_back(wire::Encode(events)); }

void RoundState::CopyEvents(int64_t first, v1::PollReply& reply) const {
  for (int64_t i = std::max(first, forgotten_); i < event_count(); ++i)
    *reply.add_events() = events_[i - forgotten_];
  reply.set_events_received(event_count());
}

void RoundState::ForgetEventsBefore(int64_t first) {
  for (; forgotten_ < first && !events_.empty(); ++forgotten_) events_.pop_front();
}

}  // namespace lockstep
