#include "core/cluster/round_state.h"

#include <algorithm>

namespace lockstep {

// Large groups beat more slowly, to keep to about 1,000 calls a second.
absl::Duration RoundState::HeartbeatPeriod() const {
  return std::min(heartbeat_timeout_ / 5, absl::Milliseconds(std::max<size_t>(200, heard_.size())));
}

absl::Status RoundState::Heartbeat(const Member& member, const RankStatus& status, Instant now) {
  LS_TRY(membership_.Heartbeat(member, status.step, now));
  heard_[member.id] = {status, now};
  return absl::OkStatus();
}

void RoundState::Tick(Instant now, const std::set<int64_t>& silent_nodes) {
  membership_.Tick(now, silent_nodes);
  PublishDecisions(now);
  const std::optional<Failure> silence = membership_.SilenceOfHolders();
  if (!std::exchange(has_told_of_silence_, silence.has_value()) && silence)
    events_.push_back({wall_clock_(), ClusterEvent::Stall{*silence}});
  if (silence) return;
  std::vector<RankStatus> ranks;
  ranks.reserve(group_.size());
  for (const Member& member : group_) ranks.push_back(heard_[member.id].status);
  if (auto stall = watchdog_.Look(ranks, now))
    events_.push_back({wall_clock_(), ClusterEvent::Stall{*std::move(stall)}});
}

std::vector<RankInfo> RoundState::DescribeRanks(Instant now) {
  std::vector<RankInfo> ranks;
  ranks.reserve(group_.size());
  for (const Member& member : group_) {
    const LastHeartbeat& last = heard_[member.id];
    ranks.push_back({member, last.status, now - last.at});
  }
  return ranks;
}

bool RoundState::PublishDecisions(Instant now) {
  const std::vector<Decision> decisions = membership_.TakeDecisions();
  for (const Decision& decision : decisions) {
    if (const auto* formed = std::get_if<decision::Formed>(&decision.what))
      group_ = formed->members;
    const absl::Time time = wall_clock_() - (now - decision.at);
    std::visit([&](const auto& what) { events_.push_back({time, what}); }, decision.what);
  }
  const bool is_healthy = membership_.HealthOf(membership_.generation()).ok();
  return std::exchange(was_healthy_, is_healthy) != is_healthy || !decisions.empty();
}

void RoundState::PublishLoss(const Failure& loss) {
  events_.push_back({wall_clock_(), decision::Survived{loss}});
}

std::vector<ClusterEvent> RoundState::EventsFrom(int64_t first) const {
  const int64_t skipped = std::clamp(first, forgotten_, event_count()) - forgotten_;
  return {events_.begin() + skipped, events_.end()};
}

void RoundState::ForgetEventsBefore(int64_t first) {
  for (; forgotten_ < first && !events_.empty(); ++forgotten_) events_.pop_front();
}

}  // namespace lockstep
