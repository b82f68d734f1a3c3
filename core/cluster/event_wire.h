// ClusterEvent and endings as proto/coordinator.proto carries them. Only for this folder's sources.

#ifndef LOCKSTEP_CORE_CLUSTER_EVENT_WIRE_H_
#define LOCKSTEP_CORE_CLUSTER_EVENT_WIRE_H_

#include "absl/functional/overload.h"
#include "core/cluster/machine.h"
#include "core/cluster/wire.h"

namespace lockstep::wire {

inline v1::Failure Encode(const Failure& failure) {
  v1::Failure encoded;
  *encoded.mutable_outcome() = Encode(AsFault(failure.kind, failure.status, failure.ranks));
  encoded.set_step(failure.step);
  if (failure.lost) *encoded.mutable_lost() = Encode(*failure.lost);
  return encoded;
}

inline Failure Decode(const v1::Failure& failure) {
  const absl::Status status = Decode(failure.outcome());
  return {FaultKindOf(status), FaultRanksOf(status), failure.step(), status,
          failure.has_lost() ? std::optional(Decode(failure.lost())) : std::nullopt};
}

inline v1::Group Encode(const decision::Formed& group) {
  v1::Group encoded;
  encoded.set_generation(group.generation);
  for (const Member& member : group.members) *encoded.add_members() = Encode(member);
  return encoded;
}

inline v1::ClusterEvent Encode(const ClusterEvent& events) {
  v1::ClusterEvent out;
  out.set_unix_micros(absl::ToUnixMicros(events.time));
  std::visit(
      absl::Overload{
          [&](const decision::Formed& group) { *out.mutable_formed() = Encode(group); },
          [&](const decision::Evict& order) { *out.mutable_evict() = Encode(order.member); },
          [&](const decision::Start& order) { *out.mutable_start() = Encode(order.member); },
          [&](const decision::Survived& fault) {
            *out.mutable_survived()->mutable_failure() = Encode(fault.failure);
            out.mutable_survived()->set_replaced(fault.replaced);
            out.mutable_survived()->set_must_stop(fault.must_stop);
          },
          [&](const ClusterEvent::Stall& stall) { *out.mutable_stall() = Encode(stall.failure); }},
      events.what);
  return out;
}

inline ClusterEvent Decode(const v1::ClusterEvent& events) {
  const absl::Time time = absl::FromUnixMicros(events.unix_micros());
  if (events.has_evict()) return {time, decision::Evict{Decode(events.evict())}};
  if (events.has_start()) return {time, decision::Start{Decode(events.start())}};
  if (events.has_stall()) return {time, ClusterEvent::Stall{Decode(events.stall())}};
  if (const auto& fault = events.survived(); events.has_survived()) {
    return {time, decision::Survived{Decode(fault.failure()), fault.replaced(), fault.must_stop()}};
  }
  decision::Formed group = {events.formed().generation()};
  for (const v1::Worker& member : events.formed().members())
    group.members.push_back(Decode(member));
  return {time, std::move(group)};
}

inline v1::Ending Encode(const Ending& ending) {
  v1::Ending encoded;
  if (ending.failure) *encoded.mutable_failure() = Encode(*ending.failure);
  if (ending.too_few_ranks) encoded.set_too_few_ranks(*ending.too_few_ranks);
  encoded.set_finished(ending.finished);
  return encoded;
}

inline Ending Decode(const v1::Ending& ending) {
  return {ending.has_failure() ? std::optional(Decode(ending.failure())) : std::nullopt,
          ending.has_too_few_ranks() ? std::optional(ending.too_few_ranks()) : std::nullopt,
          ending.finished()};
}

}  // namespace lockstep::wire

#endif  // LOCKSTEP_CORE_CLUSTER_EVENT_WIRE_H_
