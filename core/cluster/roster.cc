#include "core/cluster/roster.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/base/pausable_timer.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

// The first ban lasts this many heartbeat timeouts, and each further one this many times longer.
constexpr int kTimeoutsOfFirstBan = 6;
constexpr int kBanGrowth = 4;
// A silent machine may be gone for good, so even the wait for the last copy of the state ends.
constexpr absl::Duration kLongestWaitForState = absl::Minutes(10);

}  // namespace

Roster::Roster(Options options, int64_t first_node)
    : options_(std::move(options)), admission_(first_node), rounds_(options_.wall_clock) {}

Roster::Roster(Options options, const MembershipOptions& membership, Instant now)
    : Roster(std::move(options), /*first_node=*/0) {
  rounds_.BeginWithoutMachines(membership, now);
}

absl::StatusOr<PollReply> Roster::Poll(const PollRequest& request, Instant now) {
  const uint64_t nonce = request.nonce;
  // Large jobs poll more slowly, to keep to about 500 calls a second.
  PollReply reply = {
      .period = std::min(absl::Milliseconds(2) * std::max<int64_t>(25, std::ssize(machines_)),
                         absl::Milliseconds(100) + timeout() / 10)};
  if (!machines_.contains(nonce) && !dropped_.contains(nonce)) {
    // The serving launcher goes first, so that its own coordinator cannot refuse it.
    if (options_.server_nonce != 0 && nonce != options_.server_nonce && !has_heard_server_)
      return absl::UnavailableError("it is starting");
    reply.needs_introduction = true;
    if (!request.introduction) return reply;
    const Introduction& newcomer = *request.introduction;
    if (admission_.BeginsNextJob(newcomer, machines_, now))
      BeginNextJob(newcomer.join_request, now);
    // A coordinator that a launcher serves ends with its job, so no later job can wait for it.
    const bool is_job_ending = rounds_.has_ended() && options_.server_nonce == 0;
    reply.waits_for = admission_.Delay(nonce, newcomer, machines_, is_job_ending, now);
    if (!reply.waits_for.empty()) return reply;
    reply.needs_introduction = false;
    LS_TRY(Admit(nonce, newcomer, now));
    has_heard_server_ = true;
  }
  if (const auto found = machines_.find(nonce); found != machines_.end()) {
    MachineRecord& machine = found->second;
    machine.latest = request;
    machine.latest.introduction.reset();
    machine.heard = now;
    reply.took_exits = rounds_.Includes(machine);
    if (reply.took_exits) rounds_.Apply(machine, now);
    if (request.is_leaving) Drop(nonce, "has left", now);
    Advance(now);
  }
  LS_TRY(Answer(nonce, reply, now));
  return reply;
}

void Roster::BeginNextJob(const JoinRequest& first, Instant now) {
  last_tick_ = now;
  was_group_out_of_reach_ = false;
  machines_.clear();
  dropped_.clear();
  bans_.clear();
  admission_ = Admission(admission_.next_node(), first);
  restart_.reset();
  rounds_ = Rounds(options_.wall_clock);
}

absl::Status Roster::Admit(uint64_t nonce, const Introduction& newcomer, Instant now) {
  if (absl::Status refusal = admission_.Check(newcomer, machines_); !refusal.ok()) {
    Log(admission_.last_refusal());
    return refusal;
  }
  const bool is_rejoining = newcomer.assignment.has_value();
  if (is_rejoining && is_running()) {  // The job has gone on without it.
    dropped_.insert(nonce);
    return absl::OkStatus();
  }
  if (is_rejoining && !restart_) {
    restart_.emplace(options_.server_host);
    machines_.clear();  // They introduce themselves again, and are checked against its agreement.
  }
  machines_[nonce] = admission_.Accept(newcomer, now);
  Log(absl::StrCat(newcomer.join_request.host, is_rejoining ? " is back" : " has come", ", with ",
                   Plural(newcomer.join_request.ranks, "rank")));
  return absl::OkStatus();
}

void Roster::Tick(Instant now) {
  const bool was_paused = now - std::exchange(last_tick_, now) > kLongestPollGap;
  // If a whole group falls silent, the coordinator assumes that it is the one cut off, and that the
  // group trains on. It applies no timeouts meanwhile, which Membership takes for a pause.
  if (!was_paused && IsGroupOutOfReach(now)) {
    was_group_out_of_reach_ = true;
    return;
  }
  if (std::exchange(was_group_out_of_reach_, false) || was_paused) {
    for (auto& [nonce, machine] : machines_) machine.heard = now;
  }
  std::vector<uint64_t> overdue;
  std::set<int64_t> silent_nodes;
  for (const auto& [nonce, machine] : machines_) {
    if (nonce == options_.server_nonce) continue;
    if (now - machine.heard > timeout() && !IsWorthWaitingFor(machine, now))
      overdue.push_back(nonce);
    if (IsSilent(machine, now)) silent_nodes.insert(machine.node);
  }
  for (const uint64_t nonce : overdue) {
    Drop(nonce,
         absl::StrCat("has not been heard for ", absl::FormatDuration(timeout()),
                      " (cluster.heartbeat_timeout); it is down or cut off"),
         now);
  }
  Advance(now);
  rounds_.Tick(machines_, silent_nodes, now);
}

// A silent machine has missed several calls, but may not be overdue yet.
bool Roster::IsSilent(const MachineRecord& machine, Instant now) const {
  return now - machine.heard >= timeout() / 3;
}

// Whether the machine has the last copy of the state, and has not been started again.
bool Roster::IsWorthWaitingFor(const MachineRecord& silent, Instant now) const {
  if (!rounds_.Includes(silent) || now - silent.heard > kLongestWaitForState ||
      !round_state()->membership().HoldsLastState(silent.node, now))
    return false;
  return std::ranges::none_of(machines_, [&](const auto& entry) {
    const MachineRecord& other = entry.second;
    return !IsSilent(other, now) && other.join_request().host == silent.join_request().host &&
           other.join_request().task == silent.join_request().task;
  });
}

bool Roster::IsGroupOutOfReach(Instant now) const {
  if (!round_state() || machines_.empty()) return false;
  std::set<int64_t> nodes;
  for (const Member& member : round_state()->group()) nodes.insert(member.id.node);
  bool has_member = false;
  for (const auto& [nonce, machine] : machines_) {
    if (!nodes.contains(machine.node)) continue;
    if (!IsSilent(machine, now)) return false;
    has_member = true;
  }
  return has_member;
}

absl::StatusOr<std::shared_ptr<RoundState>> Roster::RoundStateOf(const Member& worker) const {
  if (rounds_.Includes(worker)) return round_state();
  return absl::UnavailableError("it does not know this worker's machine");
}

bool Roster::has_other_machines(Instant now) const {
  return std::ranges::any_of(machines_, [&](const auto& entry) {
    return entry.first != options_.server_nonce && entry.second.has_node() &&
           now - entry.second.heard < timeout();
  });
}

// Moves the job on as far as the machines' latest requests allow.
void Roster::Advance(Instant now) {
  if (admission_.CanStart(machines_, options_.settling_time, now)) {
    admission_.Start(machines_, options_.random);
    Log(absl::StrCat("the job starts with ", Plural(admission_.agreement()->ranks, "rank"), " on ",
                     Plural(admission_.agreement()->machines, "machine")));
  }
  if (restart_) Recall(now);
  if (!is_running()) return;

  if (round_state()) DropLeftOut(now);
  rounds_.BeginNextIfAllAsk(machines_, MembershipDefaults(), now);
  if (!round_state()) return;
  for (auto& [nonce, machine] : machines_) {
    if (!machine.has_node() && rounds_.takes_newcomers() && BanOn(machine, now) == nullptr)
      admission_.AssignIfRoom(machine, machines_);
    rounds_.TakeInIfAsking(machine, now);
  }
  round_state()->PublishDecisions(now);
}

MembershipOptions Roster::MembershipDefaults() const {
  MembershipOptions defaults = admission_.MembershipDefaults();
  defaults.server_host = options_.server_host;
  return defaults;
}

void Roster::DropLeftOut(Instant now) {
  for (const auto& [host, why] : round_state()->membership().TakeLeftOut()) {
    Ban& ban = bans_[host];
    const absl::Duration length =
        std::max(kTimeoutsOfFirstBan * timeout(), kBanGrowth * ban.length);
    ban = {why, length, now + length};
    std::vector<uint64_t> nonces;
    for (const auto& [nonce, machine] : machines_) {
      if (machine.has_node() && machine.join_request().host == host) nonces.push_back(nonce);
    }
    for (const uint64_t nonce : nonces) Drop(nonce, "is left out, because " + why, now);
  }
}

const Roster::Ban* Roster::BanOn(const MachineRecord& machine, Instant now) const {
  const auto found = bans_.find(machine.join_request().host);
  return found != bans_.end() && now < found->second.until ? &found->second : nullptr;
}

void Roster::Recall(Instant now) {
  const bool has_waited = now - admission_.last_arrival() > timeout();
  const std::optional<RecalledJob> job =
      restart_->Recall(machines_, *admission_.agreement(), admission_.max_machines(), has_waited);
  if (!job) return;
  restart_.reset();
  for (const uint64_t nonce : job->dropped) {
    machines_.erase(nonce);
    dropped_.insert(nonce);
  }
  Log("the job goes on");
  rounds_.Resume(*job, machines_, MembershipDefaults(), now);
}

void Roster::Drop(uint64_t nonce, const std::string& how, Instant now) {
  const MachineRecord machine = std::move(machines_.extract(nonce).mapped());
  Log(absl::StrCat(machine.join_request().host, " ", how));
  admission_.NoteDeparture(machine.join_request());
  if (machine.has_node() && is_running()) dropped_.insert(nonce);
  rounds_.Lose(machine, how, now);
}

absl::Status Roster::Answer(uint64_t nonce, PollReply& reply, Instant now) {
  const auto found = machines_.find(nonce);
  if (found == machines_.end()) {
    reply.is_dropped = true;
    return absl::OkStatus();
  }
  const MachineRecord& machine = found->second;
  const Round& round = rounds_.current();
  if (!machine.has_node() && round.takes_newcomers && rounds_.has_ended()) {
    machines_.erase(found);
    return absl::FailedPreconditionError("the job has ended without this machine");
  }
  if (rounds_.Includes(machine) && machine.latest.round.name != round.name) {
    return absl::FailedPreconditionError(
        absl::StrCat("this machine is about to run '", machine.latest.round.name,
                     "' but the others '", round.name, "'; start the job again"));
  }
  if (admission_.agreement()) reply.job_id = admission_.agreement()->job_id;
  if (restart_) {
    reply.waits_for = restart_->DescribeWait();
  } else if (!machine.has_node()) {
    const Ban* ban = BanOn(machine, now);
    reply.waits_for = ban == nullptr ? admission_.DescribeWait(machines_)
                                     : absl::StrCat(ban->why, ", so this machine is left out for ",
                                                    absl::FormatDuration(ban->length));
  } else {
    reply.assignment = NodeAssignment{machine.node, *admission_.agreement()};
    if (const auto server = machines_.find(options_.server_nonce); server != machines_.end())
      reply.server = {options_.server_host, server->second.node};
    rounds_.Answer(machine, reply);
  }
  return absl::OkStatus();
}

void Roster::Log(const std::string& line) const {
  if (options_.log) options_.log(line);
}

}  // namespace lockstep
