#include "core/cluster/rounds.h"

#include <algorithm>

#include "core/base/fault.h"
#include "core/base/text.h"

namespace lockstep {

bool Rounds::takes_newcomers() const {
  return round_.takes_newcomers && stopped_by_.empty() && !has_ended();
}

bool Rounds::Includes(const MachineRecord& machine) const {
  return machine.was_taken_into_round && machine.latest.round.number == round_.number;
}

bool Rounds::Includes(const Member& worker) const {
  return worker.round == round_.number && nodes_.contains(worker.id.node);
}

void Rounds::BeginNextIfAllAsk(MachineTable& machines, const MembershipOptions& defaults,
                               Instant now) {
  const Round* next = nullptr;
  for (const auto& [nonce, machine] : machines) {
    if (!machine.has_node()) continue;
    if (machine.latest.round.number <= round_.number) return;
    if (next == nullptr) next = &machine.latest.round;
  }
  if (next != nullptr) Begin(*next, machines, defaults, now);
}

void Rounds::Resume(const RecalledJob& job, MachineTable& machines,
                    const MembershipOptions& defaults, Instant now) {
  if (job.round.number == 0) return;
  Begin(job.round, machines, defaults, now);
  state_->membership().ContinueFrom(job.last_group.generation);
  recalled_group_ = job.last_group;
  if (job.loss) state_->PublishLoss(*job.loss);
}

void Rounds::BeginWithoutMachines(const MembershipOptions& options, Instant now) {
  state_ = std::make_shared<RoundState>(options, wall_clock_, now);
  nodes_ = {0};
}

void Rounds::Begin(const Round& round, MachineTable& machines, MembershipOptions options,
                   Instant now) {
  round_ = round;
  recalled_group_ = {};
  int restarts = 0;  // Those that an earlier coordinator has spent.
  for (const auto& [nonce, machine] : machines) {
    if (!machine.has_node()) continue;
    for (const Member& worker : machine.latest.running) restarts += worker.incarnation;
  }
  options.min_ranks = round.min_ranks.value_or(options.min_ranks);
  // A machine with less memory than the others may need more ranks, and shards.
  for (const auto& [nonce, machine] : machines) {
    const Round& own = machine.latest.round;
    if (!machine.has_node() || own.number != round.number) continue;
    options.min_ranks = std::max(options.min_ranks, own.min_ranks.value_or(1));
    round_.is_sharded |= own.is_sharded;
    round_.min_ranks_if_sharded = std::max(round_.min_ranks_if_sharded, own.min_ranks_if_sharded);
  }
  if (round_.is_sharded)
    options.min_ranks = std::max(options.min_ranks, round_.min_ranks_if_sharded);
  options.saves_before_waiting = round_.is_sharded;
  options.max_restarts = std::max(0, round.max_restarts - restarts);
  options.stall_timeout = round.stall_timeout;
  state_ = std::make_shared<RoundState>(options, wall_clock_, now);
  nodes_.clear();
  for (auto& [nonce, machine] : machines) {
    if (machine.has_node()) TakeIn(machine, now);
  }
  for (const Failure& loss : std::exchange(early_losses_, {})) state_->PublishLoss(loss);
}

void Rounds::TakeInIfAsking(MachineRecord& machine, Instant now) {
  if (machine.has_node() && !machine.was_taken_into_round &&
      machine.latest.round.number == round_.number)
    TakeIn(machine, now);
}

void Rounds::TakeIn(MachineRecord& machine, Instant now) {
  machine.was_taken_into_round = true;
  machine.events_received = state_->event_count();
  nodes_.insert(machine.node);
  Membership& membership = state_->membership();
  // A machine that comes from an earlier coordinator has started its workers already.
  for (const Member& worker : machine.latest.running) membership.Expect(worker, now);
  for (const WorkerExit& exit : machine.latest.exits) membership.Expect(exit.member, now);
  if (machine.latest.has_started) return;
  const JoinRequest& request = machine.join_request();
  for (int local_rank = 0; local_rank < request.ranks; ++local_rank)
    membership.Expect({.id = {request.host, local_rank, machine.node}, .round = round_.number},
                      now);
}

void Rounds::Apply(MachineRecord& machine, Instant now) {
  const PollRequest& request = machine.latest;
  Membership& membership = state_->membership();
  machine.events_received = std::max(machine.events_received, request.events_received);
  if (!request.stop_signal.empty() && stopped_by_.empty()) {
    stopped_by_ = absl::StrCat(request.stop_signal, " on ", machine.join_request().host);
    membership.Stop(now);
  }
  for (const WorkerExit& exit : request.exits) {
    // The worker's own call of Leave may not have got through.
    if (exit.exit_reason)
      membership.Leave(exit.member, absl::OkStatus(), now, *exit.exit_reason).IgnoreError();
    membership.Exited(exit.member, exit.how, exit.would_repeat, now);
  }
  for (const Member& worker : request.suspended) membership.Suspended(worker, now);
}

void Rounds::Lose(const MachineRecord& machine, const std::string& how, Instant now) {
  if (machine.was_taken_into_round) {
    state_->membership().Abandon(machine.node, how, now);
  } else if (machine.has_node() && !state_) {
    early_losses_.push_back({.kind = fault::kRankLost,
                             .status = absl::UnavailableError(absl::StrCat(
                                 AtStep(0), "machine ", machine.join_request().host, " ", how,
                                 ", so the job has fewer than it began with"))});
  }
}

void Rounds::Tick(const MachineTable& machines, const std::set<int64_t>& silent_nodes,
                  Instant now) {
  if (!state_) return;
  state_->Tick(now, silent_nodes);
  int64_t received_by_all = state_->event_count();
  for (const auto& [nonce, machine] : machines) {
    if (machine.has_node()) received_by_all = std::min(received_by_all, machine.events_received);
  }
  state_->ForgetEventsBefore(received_by_all);
}

void Rounds::Answer(const MachineRecord& machine, PollReply& reply) const {
  if (machine.latest.round.number > round_.number)
    reply.waits_for = "other machines are still preparing";
  reply.round = round_;
  reply.stopped_by = stopped_by_;
  if (state_ && !machine.latest.has_started) {
    reply.last_group = state_->group().empty()
                           ? recalled_group_
                           : decision::Formed{state_->membership().generation(), state_->group()};
  }
  if (!Includes(machine)) return;
  reply.is_in_round = true;
  reply.events = state_->EventsFrom(machine.events_received);
  reply.events_received = state_->event_count();
  reply.ending = state_->membership().ending();
}

}  // namespace lockstep
