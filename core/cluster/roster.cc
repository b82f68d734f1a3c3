#include "core/cluster/roster.h"

#include <algorithm>

#include "core/base/fault.h"
#include "core/base/hash.h"
#include "core/base/pausable_timer.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/cluster/admission.h"
#include "core/cluster/event_wire.h"
#include "core/cluster/quorum.h"

namespace lockstep {
namespace {

// With fewer than its most machines, a job waits this long after the last for another. It is also
// more than an earlier job's machines need to find a coordinator that has restarted.
constexpr absl::Duration kSettlingTime = absl::Seconds(3);
// An elastic job leaves room for late machines of this size, if its first ones are smaller.
constexpr int kRanksOfALateMachine = 8;

// The launch that a machine belongs to, or 0 if any will do.
int64_t JobIdOf(const v1::PollRequest::Introduction& introduction) {
  return introduction.has_assignment() ? introduction.assignment().agreement().job_id()
                                       : introduction.join_request().job_id();
}

}  // namespace

absl::Status Roster::Poll(const v1::PollRequest& request, v1::PollReply& reply, Instant now) {
  const uint64_t nonce = request.nonce();
  reply.set_period_seconds(std::min(0.002 * std::max<double>(25, machines_.size()),
                                    0.1 + rules_.heartbeat_timeout_seconds() / 10));
  if (!machines_.contains(nonce) && !dropped_.contains(nonce)) {
    // The others are compared with the first, and a launcher must not be refused by its own server.
    if (options_.server_nonce != 0 && nonce != options_.server_nonce && !has_heard_server_)
      return absl::UnavailableError("it is starting");
    reply.set_needs_introduction(true);
    if (!request.has_introduction()) return absl::OkStatus();
    reply.set_waits_for(AdmissionDelay(request, now));
    if (!reply.waits_for().empty()) return absl::OkStatus();
    reply.set_needs_introduction(false);
    delayed_.erase(nonce);
    LS_TRY(Receive(request, now));
    has_heard_server_ = true;
  }
  if (machines_.contains(nonce)) {
    Machine& machine = machines_.at(nonce);
    machine.latest = request;
    machine.latest.clear_introduction();
    machine.heard = now;
    machine.has_applied = false;
    if (IsInThisRound(machine)) Apply(machine, now);
    if (request.is_leaving()) Drop(nonce, "has left", now);
    Advance(now);
  }
  if (!machines_.contains(nonce)) {
    reply.set_is_dropped(true);
    return absl::OkStatus();
  }
  const Machine& machine = machines_.at(nonce);
  if (machine.node == 0 && round_.takes_newcomers() && HasEnded()) {
    machines_.erase(nonce);
    return absl::FailedPreconditionError("the job has ended without this machine");
  }
  if (IsInThisRound(machine) && request.round().name() != round_.name()) {
    return absl::FailedPreconditionError(absl::StrCat("this machine is about to run '",
                                                      request.round().name(), "' but the others '",
                                                      round_.name(), "'; start the job again"));
  }
  Answer(machine, reply);
  return absl::OkStatus();
}

// Says why a machine cannot be heard out yet, if so. Whether it is late for this job or early for
// the next depends on whether this job's machines are still there.
std::string Roster::AdmissionDelay(const v1::PollRequest& request, Instant now) {
  const v1::JoinRequest& applicant = request.introduction().join_request();
  const bool is_rejoining = request.introduction().has_assignment();
  if (stage_ == Stage::kGathering) {
    if (!is_rejoining && applicant.job_id() != 0)
      return "no other machine of this job has come back";
    if (machines_.empty()) StartOver(applicant, now);
    return "";
  }
  if (JobIdOf(request.introduction()) == agreement_.job_id()) return "";
  Instant last_heard = -absl::InfiniteDuration();
  for (const Machine* machine : Assigned()) last_heard = std::max(last_heard, machine->heard);
  if (now - last_heard > timeout()) {
    StartOver(applicant, now);
    return AdmissionDelay(request, now);
  }
  if (HasEnded() && options_.server_nonce == 0) return "an earlier job is ending";
  return last_heard > delayed_.try_emplace(request.nonce(), now).first->second
             ? ""
             : "an earlier job's machines have fallen silent";
}

void Roster::StartOver(const v1::JoinRequest& first, Instant now) {
  Roster next(options_, next_node_);
  next.has_heard_server_ = has_heard_server_;
  next.last_tick_ = now;
  next.rules_ = first;
  *this = std::move(next);
}

absl::Status Roster::Receive(const v1::PollRequest& request, Instant now) {
  const v1::PollRequest::Introduction& introduction = request.introduction();
  const v1::JoinRequest& applicant = introduction.join_request();
  const bool is_rejoining = introduction.has_assignment();
  const int64_t job_id = JobIdOf(introduction);
  absl::Status refusal = CheckFits(applicant);
  if (stage_ != Stage::kGathering && job_id != 0 && job_id != agreement_.job_id()) {
    refusal = absl::FailedPreconditionError("it now serves another job");
  }
  if (!refusal.ok()) {
    last_refusal_ = absl::StrCat(applicant.host(), " was refused: ", refusal.message());
    Log(last_refusal_);
    return refusal;
  }
  if (is_rejoining && stage_ == Stage::kRunning) {  // It has come too late.
    dropped_.insert(request.nonce());
    return absl::OkStatus();
  }
  if (is_rejoining && stage_ == Stage::kGathering) {
    stage_ = Stage::kRecalling;
    agreement_ = introduction.assignment().agreement();
    machines_.clear();  // They apply again, and are checked against those terms.
  }
  AdoptFacts(applicant, rules_);
  gone_.erase(NameOf(applicant));
  machines_[request.nonce()] = {.introduction = introduction,
                                .node = introduction.assignment().node()};
  next_node_ = std::max(next_node_, introduction.assignment().node() + 1);
  last_arrival_ = now;
  Log(absl::StrCat(applicant.host(), is_rejoining ? " is back" : " has come", ", with ",
                   Plural(applicant.ranks(), "rank")));
  return absl::OkStatus();
}

absl::Status Roster::CheckFits(const v1::JoinRequest& applicant) const {
  LS_TRY(CheckSameFacts(applicant, rules_));
  if (stage_ != Stage::kGathering)
    LS_TRY(CheckSameRun(applicant, agreement_.run(), agreement_.leader()));
  for (const auto& [nonce, machine] : machines_) {
    LS_TRY(CheckSameRun(applicant, machine.join_request().run(), machine.join_request().host()));
  }
  return absl::OkStatus();
}

void Roster::Tick(Instant now) {
  const absl::Duration gap = now - last_tick_;
  // If a whole group falls silent it is the coordinator that is cut off, and they are training on.
  // To stand still then is, to Membership too, the same as to have been paused.
  if (gap <= kLongestPollGap && IsGroupOutOfReach(now)) {
    last_tick_ = now;
    is_holding_ = true;
    return;
  }
  last_tick_ = now;
  if (std::exchange(is_holding_, false) || gap > kLongestPollGap) {
    for (auto& [nonce, machine] : machines_) machine.heard = now;
  }
  std::vector<uint64_t> overdue;
  std::set<int64_t> silent_nodes;
  for (const auto& [nonce, machine] : machines_) {
    if (nonce == options_.server_nonce) continue;
    if (now - machine.heard > timeout()) overdue.push_back(nonce);
    if (IsSilent(machine, now)) silent_nodes.insert(machine.node);
  }
  for (const uint64_t nonce : overdue) {
    Drop(nonce,
         absl::StrCat("has not been heard for ", absl::FormatDuration(timeout()),
                      " (cluster.heartbeat_timeout); it is down or cut off"),
         now);
  }
  Advance(now);
  if (!round_state_) return;
  round_state_->Tick(now, silent_nodes);
  int64_t heard_by_all = round_state_->event_count();
  for (const Machine* machine : Assigned())
    heard_by_all = std::min(heard_by_all, machine->events_received);
  round_state_->ForgetEventsBefore(heard_by_all);
}

// Not so once it has asked for the next.
bool Roster::IsInThisRound(const Machine& machine) const {
  return machine.is_in_round && machine.latest.round().number() == round_.number();
}

// It has missed several calls, but may not be overdue yet.
bool Roster::IsSilent(const Machine& machine, Instant now) const {
  return now - machine.heard >= timeout() / 3;
}

bool Roster::IsGroupOutOfReach(Instant now) const {
  if (!round_state_ || machines_.empty()) return false;
  std::set<int64_t> nodes;
  for (const Member& member : round_state_->group()) nodes.insert(member.id.node);
  bool has_member = false;
  for (const auto& [nonce, machine] : machines_) {
    if (!nodes.contains(machine.node)) continue;
    if (!IsSilent(machine, now)) return false;
    has_member = true;
  }
  return has_member;
}

absl::StatusOr<std::shared_ptr<RoundState>> Roster::RoundStateOf(const Member& worker) const {
  if (round_state_ && worker.round == round_.number() && nodes_in_round_.contains(worker.id.node))
    return round_state_;
  return absl::UnavailableError("it does not know this worker's machine");
}

bool Roster::has_other_machines(Instant now) const {
  return std::ranges::any_of(machines_, [&](const auto& entry) {
    return entry.first != options_.server_nonce && entry.second.node != 0 &&
           now - entry.second.heard < timeout();
  });
}

std::vector<Roster::Machine*> Roster::Assigned() {
  std::vector<Machine*> assigned;
  for (auto& [nonce, machine] : machines_) {
    if (machine.node != 0) assigned.push_back(&machine);
  }
  return assigned;
}

void Roster::Advance(Instant now) {
  if (stage_ == Stage::kGathering) {
    const int64_t count = std::ssize(machines_);
    const bool is_settled = count >= rules_.min_machines() && now - last_arrival_ > kSettlingTime;
    if (count > 0 && (count >= rules_.max_machines() || is_settled)) StartJob();
  }
  if (stage_ == Stage::kRecalling) Recall(now);
  if (stage_ != Stage::kRunning) return;

  const std::vector<Machine*> assigned = Assigned();
  const auto is_ready = [&](const Machine* machine) {
    return machine->latest.round().number() > round_.number();
  };
  if (!assigned.empty() && std::ranges::all_of(assigned, is_ready))
    BeginRound(assigned.front()->latest.round(), now);
  if (!round_state_) return;
  for (auto& [nonce, machine] : machines_) {
    if (machine.node == 0 && HasRoomFor(machine)) Assign(machine);
    if (machine.node != 0 && !machine.is_in_round &&
        machine.latest.round().number() == round_.number())
      TakeIntoRound(machine, now);
  }
  round_state_->Collect(now);
}

void Roster::StartJob() {
  std::vector<Machine*> first;
  first.reserve(machines_.size());
  for (auto& [nonce, machine] : machines_) first.push_back(&machine);
  std::ranges::stable_sort(first, {}, [](const Machine* machine) {
    return std::pair(machine->join_request().task(), machine->join_request().host());
  });

  const auto progress = [](const Machine* machine) { return machine->join_request().progress(); };
  const v1::JoinRequest& leader = std::ranges::max(first, {}, progress)->join_request();
  int largest = 0;
  for (Machine* machine : first) {
    Assign(*machine);
    agreement_.set_ranks(agreement_.ranks() + machine->join_request().ranks());
    largest = std::max(largest, machine->join_request().ranks());
  }
  agreement_.set_job_id(next_node_++);
  agreement_.set_leader(leader.host());
  agreement_.set_starting_point(leader.starting_point());
  agreement_.set_run(leader.run().empty() ? FormatHash(FreshNonce()) : leader.run());
  agreement_.set_machines(static_cast<int>(first.size()));
  // Those that come late to an elastic job may be larger than any that it began with.
  agreement_.set_max_ranks(rules_.is_elastic()
                               ? rules_.max_machines() * std::max(largest, kRanksOfALateMachine)
                               : agreement_.ranks());
  stage_ = Stage::kRunning;
  Log(absl::StrCat("the job starts with ", Plural(agreement_.ranks(), "rank"), " on ",
                   Plural(agreement_.machines(), "machine")));
}

void Roster::Recall(Instant now) {
  const std::vector<Machine*> rejoining = Assigned();
  if (rejoining.empty()) return;
  const auto generation = [](const Machine* machine) {
    return machine->introduction.last_group().generation();
  };
  const Machine& witness = *std::ranges::max(rejoining, {}, [&](const Machine* machine) {
    return std::pair(generation(machine), machine->latest.round().number());
  });
  const v1::Group last = witness.introduction.last_group();
  // A launcher that served the coordinator has died if its port is free, and its workers with it.
  const v1::Server& server = witness.introduction.server();
  Quorum count(last, server.host() == options_.server_host ? server.node() : 0);
  for (const Machine* machine : rejoining) count.Add(machine->node, machine->latest);
  shortfall_ = count.Describe();
  bool is_complete = count.is_complete();
  bool is_majority = count.is_majority();
  // The first group may have formed, though none of these heard of it.
  if (last.generation() == 0) {
    shortfall_ =
        absl::StrCat(rejoining.size(), " of ", agreement_.machines(), " machines have come back");
    is_complete = std::ssize(rejoining) >= agreement_.machines();
    is_majority = 2 * std::ssize(rejoining) > agreement_.machines();
  }
  if (!is_complete && !(is_majority && now - last_arrival_ > timeout())) return;

  stage_ = Stage::kRunning;
  const v1::Round round = witness.latest.round();
  // These were dropped before, and do not know it.
  std::erase_if(machines_, [&](const auto& entry) {
    const Machine& machine = entry.second;
    const bool is_stale =
        machine.node != 0 &&
        (machine.latest.round().number() != round.number() ||
         (generation(&machine) < last.generation() && !count.Includes(machine.node)));
    if (is_stale) dropped_.insert(entry.first);
    return is_stale;
  });
  Log("the job goes on");
  if (round.number() == 0) return;
  BeginRound(round, now);
  round_state_->membership().Succeed(last.generation());
  last_group_ = last;
  if (const std::optional<Failure> loss = count.Loss())
    round_state_->Publish({absl::Now(), decision::Survived{*loss}});
}

void Roster::Assign(Machine& machine) { machine.node = next_node_++; }

bool Roster::HasRoomFor(const Machine& machine) const {
  const int64_t job_id = machine.join_request().job_id();
  if (!round_.takes_newcomers() || !stopped_by_.empty() || round_state_->membership().ending() ||
      (job_id != 0 && job_id != agreement_.job_id()))
    return false;
  int machines = 1;
  int ranks = machine.join_request().ranks();
  for (const auto& [nonce, other] : machines_) {
    machines += other.node != 0 ? 1 : 0;
    ranks += other.node != 0 ? other.join_request().ranks() : 0;
  }
  return machines <= rules_.max_machines() && ranks <= agreement_.max_ranks();
}

void Roster::BeginRound(const v1::Round& round, Instant now) {
  round_ = round;
  last_group_.Clear();
  int replaced = 0;  // Under an earlier coordinator.
  for (Machine* machine : Assigned()) {
    machine->is_in_round = false;
    for (const v1::Worker& worker : machine->latest.running()) replaced += worker.incarnation();
  }
  round_state_ = std::make_shared<RoundState>(
      MembershipOptions{.ranks = 0,
                        .min_ranks = round.has_min_ranks() ? round.min_ranks() : agreement_.ranks(),
                        .max_restarts = std::max(0, round.max_restarts() - replaced),
                        .heartbeat_timeout = timeout(),
                        .stall_timeout = absl::Seconds(round.stall_timeout_seconds()),
                        .min_machines = rules_.is_elastic() ? rules_.min_machines() : 1},
      now);
  nodes_in_round_.clear();
  for (Machine* machine : Assigned()) TakeIntoRound(*machine, now);
  for (const Failure& loss : std::exchange(untold_, {}))
    round_state_->Publish({absl::Now(), decision::Survived{loss}});
}

void Roster::TakeIntoRound(Machine& machine, Instant now) {
  machine.is_in_round = true;
  machine.events_received = round_state_->event_count();
  machine.latest.set_events_received(machine.events_received);
  nodes_in_round_.insert(machine.node);
  Membership& membership = round_state_->membership();
  // A machine that has served under an earlier coordinator has started its workers already.
  for (const v1::Worker& worker : machine.latest.running())
    membership.Expect(wire::Decode(worker), now);
  for (const v1::Exit& exit : machine.latest.exits())
    membership.Expect(wire::Decode(exit.worker()), now);
  if (machine.latest.has_started()) return;
  for (int local_rank = 0; local_rank < machine.join_request().ranks(); ++local_rank) {
    membership.Expect(
        {.id = {machine.join_request().host(), local_rank, machine.node}, .round = round_.number()},
        now);
  }
}

void Roster::Apply(Machine& machine, Instant now) {
  const v1::PollRequest& said = machine.latest;
  Membership& membership = round_state_->membership();
  machine.events_received = std::max(machine.events_received, said.events_received());
  if (!said.stop_signal().empty() && stopped_by_.empty()) {
    stopped_by_ = absl::StrCat(said.stop_signal(), " on ", machine.join_request().host());
    membership.StopReplacing();
  }
  for (const v1::Exit& exit : said.exits()) {
    const Member member = wire::Decode(exit.worker());
    // Its own last call may not have got through.
    if (exit.has_exit_reason())
      membership.Leave(member, absl::OkStatus(), now, static_cast<ExitReason>(exit.exit_reason()))
          .IgnoreError();
    membership.Exited(member, exit.how(), exit.would_repeat(), now);
  }
  for (const v1::Worker& worker : said.suspended()) membership.Suspended(wire::Decode(worker), now);
  machine.has_applied = true;
}

void Roster::Drop(uint64_t nonce, const std::string& how, Instant now) {
  const Machine machine = std::move(machines_.extract(nonce).mapped());
  Log(absl::StrCat(machine.join_request().host(), " ", how));
  if (stage_ == Stage::kGathering) gone_[NameOf(machine.join_request())] = machine.join_request();
  if (machine.node != 0 && stage_ == Stage::kRunning) dropped_.insert(nonce);
  if (machine.is_in_round) {
    round_state_->membership().Abandon(machine.node, how, now);
  } else if (machine.node != 0 && !round_state_) {
    untold_.push_back({.kind = fault::kRankLost,
                       .status = absl::UnavailableError(
                           absl::StrCat(AtStep(0), "machine ", machine.join_request().host(), " ",
                                        how, ", so the job has fewer than it began with"))});
  }
}

void Roster::Answer(const Machine& machine, v1::PollReply& reply) const {
  reply.set_waits_for(DescribeWait(machine));
  reply.set_job_id(agreement_.job_id());
  if (stage_ != Stage::kRunning || machine.node == 0) return;
  reply.mutable_assignment()->set_node(machine.node);
  *reply.mutable_assignment()->mutable_agreement() = agreement_;
  if (const auto server = machines_.find(options_.server_nonce); server != machines_.end()) {
    reply.mutable_server()->set_host(options_.server_host);
    reply.mutable_server()->set_node(server->second.node);
  }
  *reply.mutable_round() = round_;
  reply.set_stopped_by(stopped_by_);
  if (round_state_ && !machine.latest.has_started()) {
    *reply.mutable_last_group() =
        round_state_->group().empty()
            ? last_group_
            : wire::Encode(
                  decision::Formed{round_state_->membership().generation(), round_state_->group()});
  }
  if (!IsInThisRound(machine)) return;
  reply.set_is_in_round(true);
  reply.set_took_exits(machine.has_applied);
  round_state_->CopyEvents(machine.events_received, reply);
  if (const std::optional<Ending> ending = round_state_->membership().ending())
    *reply.mutable_ending() = wire::Encode(*ending);
}

std::string Roster::DescribeWait(const Machine& machine) const {
  if (stage_ == Stage::kRecalling) return "the coordinator has restarted, and " + shortfall_;
  if (stage_ == Stage::kRunning) {
    if (machine.node != 0)
      return machine.latest.round().number() > round_.number()
                 ? "other machines are still preparing"
                 : "";
    return absl::StrCat("the job that runs has no room for this machine (at most ",
                        Plural(rules_.max_machines(), "machine"), " and ",
                        Plural(agreement_.max_ranks(), "rank"), ")");
  }

  std::vector<const v1::JoinRequest*> present;
  present.reserve(machines_.size());
  for (const auto& [nonce, other] : machines_) present.push_back(&other.join_request());
  return DescribeGathering(present, gone_) + (last_refusal_.empty() ? "" : "; " + last_refusal_);
}

void Roster::Log(const std::string& line) const {
  if (options_.log) options_.log(line);
}

}  // namespace lockstep
