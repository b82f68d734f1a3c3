#include "core/cluster/rpc/wire.h"

#include "absl/functional/overload.h"
#include "core/base/fault.h"

namespace lockstep::wire {
namespace {

// The overloads in this namespace would otherwise hide those of the header.
using wire::Decode;
using wire::Encode;

std::vector<Member> DecodeWorkers(const google::protobuf::RepeatedPtrField<v1::Worker>& workers) {
  std::vector<Member> members;
  members.reserve(workers.size());
  for (const v1::Worker& worker : workers) members.push_back(Decode(worker));
  return members;
}

v1::Failure Encode(const Failure& failure) {
  v1::Failure encoded;
  *encoded.mutable_outcome() = Encode(AsFault(failure.kind, failure.status, failure.ranks));
  encoded.set_step(failure.step);
  if (failure.lost) *encoded.mutable_lost() = Encode(*failure.lost);
  return encoded;
}

Failure Decode(const v1::Failure& failure) {
  const absl::Status status = Decode(failure.outcome());
  return {FaultKindOf(status), FaultRanksOf(status), failure.step(), status,
          failure.has_lost() ? std::optional(Decode(failure.lost())) : std::nullopt};
}

v1::Group Encode(const decision::Formed& group) {
  v1::Group encoded;
  encoded.set_generation(group.generation);
  for (const Member& member : group.members) *encoded.add_members() = Encode(member);
  return encoded;
}

decision::Formed Decode(const v1::Group& group) {
  return {group.generation(), DecodeWorkers(group.members())};
}

v1::ClusterEvent Encode(const ClusterEvent& event) {
  v1::ClusterEvent out;
  out.set_unix_micros(absl::ToUnixMicros(event.time));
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
      event.what);
  return out;
}

ClusterEvent Decode(const v1::ClusterEvent& event) {
  const absl::Time time = absl::FromUnixMicros(event.unix_micros());
  if (event.has_evict()) return {time, decision::Evict{Decode(event.evict())}};
  if (event.has_start()) return {time, decision::Start{Decode(event.start())}};
  if (event.has_stall()) return {time, ClusterEvent::Stall{Decode(event.stall())}};
  if (const auto& fault = event.survived(); event.has_survived()) {
    return {time, decision::Survived{Decode(fault.failure()), fault.replaced(), fault.must_stop()}};
  }
  return {time, Decode(event.formed())};
}

v1::Ending Encode(const Ending& ending) {
  v1::Ending encoded;
  if (ending.failure) *encoded.mutable_failure() = Encode(*ending.failure);
  if (ending.too_few_ranks) encoded.set_too_few_ranks(*ending.too_few_ranks);
  encoded.set_finished(ending.finished);
  return encoded;
}

Ending Decode(const v1::Ending& ending) {
  return {ending.has_failure() ? std::optional(Decode(ending.failure())) : std::nullopt,
          ending.has_too_few_ranks() ? std::optional(ending.too_few_ranks()) : std::nullopt,
          ending.finished()};
}

v1::JoinRequest Encode(const JoinRequest& request) {
  v1::JoinRequest out;
  out.set_host(request.host);
  out.set_ranks(request.ranks);
  if (request.task) out.set_task(*request.task);
  out.set_min_machines(request.min_machines);
  out.set_max_machines(request.max_machines);
  out.set_is_elastic(request.is_elastic);
  out.set_heartbeat_timeout_seconds(absl::ToDoubleSeconds(request.heartbeat_timeout));
  for (const auto& [key, value, file] : request.facts) {
    v1::JoinRequest::Fact& fact = *out.add_facts();
    fact.set_key(key);
    fact.set_value(value);
    fact.set_file(file);
  }
  out.set_run(request.run);
  out.set_progress(request.progress);
  out.set_starting_point(request.starting_point);
  out.set_job_id(request.job_id);
  return out;
}

JoinRequest Decode(const v1::JoinRequest& request) {
  JoinRequest out = {.host = request.host(),
                     .ranks = request.ranks(),
                     .task = request.has_task() ? std::optional(request.task()) : std::nullopt,
                     .min_machines = request.min_machines(),
                     .max_machines = request.max_machines(),
                     .is_elastic = request.is_elastic(),
                     .heartbeat_timeout = absl::Seconds(request.heartbeat_timeout_seconds()),
                     .run = request.run(),
                     .progress = request.progress(),
                     .starting_point = request.starting_point(),
                     .job_id = request.job_id()};
  for (const v1::JoinRequest::Fact& fact : request.facts())
    out.facts.push_back({fact.key(), fact.value(), fact.file()});
  return out;
}

v1::NodeAssignment Encode(const NodeAssignment& assignment) {
  v1::NodeAssignment out;
  out.set_node(assignment.node);
  v1::JobAgreement& agreement = *out.mutable_agreement();
  agreement.set_job_id(assignment.agreement.job_id);
  agreement.set_leader(assignment.agreement.leader);
  agreement.set_starting_point(assignment.agreement.starting_point);
  agreement.set_run(assignment.agreement.run);
  agreement.set_machines(assignment.agreement.machines);
  agreement.set_ranks(assignment.agreement.ranks);
  agreement.set_max_ranks(assignment.agreement.max_ranks);
  return out;
}

NodeAssignment Decode(const v1::NodeAssignment& assignment) {
  const v1::JobAgreement& agreement = assignment.agreement();
  return {assignment.node(),
          {agreement.job_id(), agreement.leader(), agreement.starting_point(), agreement.run(),
           agreement.machines(), agreement.ranks(), agreement.max_ranks()}};
}

v1::Round Encode(const Round& round) {
  v1::Round out;
  out.set_number(round.number);
  out.set_name(round.name);
  if (round.min_ranks) out.set_min_ranks(*round.min_ranks);
  out.set_max_restarts(round.max_restarts);
  out.set_stall_timeout_seconds(absl::ToDoubleSeconds(round.stall_timeout));
  out.set_takes_newcomers(round.takes_newcomers);
  out.set_plan(round.plan);
  out.set_is_sharded(round.is_sharded);
  out.set_min_ranks_if_sharded(round.min_ranks_if_sharded);
  return out;
}

Round Decode(const v1::Round& round) {
  return {.name = round.name(),
          .min_ranks = round.has_min_ranks() ? std::optional(round.min_ranks()) : std::nullopt,
          .max_restarts = round.max_restarts(),
          .stall_timeout = absl::Seconds(round.stall_timeout_seconds()),
          .takes_newcomers = round.takes_newcomers(),
          .number = round.number(),
          .plan = round.plan(),
          .is_sharded = round.is_sharded(),
          .min_ranks_if_sharded = round.min_ranks_if_sharded()};
}

v1::Server Encode(const ServingMachine& server) {
  v1::Server out;
  out.set_host(server.host);
  out.set_node(server.node);
  return out;
}

ServingMachine Decode(const v1::Server& server) { return {server.host(), server.node()}; }

v1::Exit Encode(const WorkerExit& exit) {
  v1::Exit out;
  *out.mutable_worker() = Encode(exit.member);
  out.set_how(exit.how);
  out.set_would_repeat(exit.would_repeat);
  if (exit.exit_reason) out.set_exit_reason(static_cast<v1::ExitReason>(*exit.exit_reason));
  return out;
}

WorkerExit Decode(const v1::Exit& exit) {
  WorkerExit out = {Decode(exit.worker()), exit.how(), exit.would_repeat()};
  if (exit.has_exit_reason()) out.exit_reason = static_cast<ExitReason>(exit.exit_reason());
  return out;
}

v1::PollRequest::Introduction Encode(const Introduction& introduction) {
  v1::PollRequest::Introduction out;
  *out.mutable_join_request() = Encode(introduction.join_request);
  if (introduction.assignment) *out.mutable_assignment() = Encode(*introduction.assignment);
  *out.mutable_last_group() = Encode(introduction.last_group);
  *out.mutable_server() = Encode(introduction.server);
  return out;
}

Introduction Decode(const v1::PollRequest::Introduction& introduction) {
  Introduction out = {.join_request = Decode(introduction.join_request()),
                      .last_group = Decode(introduction.last_group()),
                      .server = Decode(introduction.server())};
  if (introduction.has_assignment()) out.assignment = Decode(introduction.assignment());
  return out;
}

}  // namespace

v1::Worker Encode(const Member& member) {
  v1::Worker worker;
  worker.set_host(member.id.host);
  worker.set_local_rank(member.id.local_rank);
  worker.set_incarnation(member.incarnation);
  worker.set_pid(member.pid);
  worker.set_device(member.device);
  worker.set_node(member.id.node);
  worker.set_round(member.round);
  return worker;
}

Member Decode(const v1::Worker& worker) {
  return {{worker.host(), worker.local_rank(), worker.node()},
          worker.pid(),
          worker.device(),
          worker.incarnation(),
          worker.round()};
}

v1::Outcome Encode(const absl::Status& status) {
  v1::Outcome outcome;
  outcome.set_code(static_cast<int>(status.code()));
  outcome.set_message(status.message());
  outcome.set_fault_kind(FaultKindOf(status));
  for (const int rank : FaultRanksOf(status)) outcome.add_fault_ranks(rank);
  return outcome;
}

absl::Status Decode(const v1::Outcome& outcome) {
  return AsFault(outcome.fault_kind(),
                 {static_cast<absl::StatusCode>(outcome.code()), outcome.message()},
                 std::vector<int>(outcome.fault_ranks().begin(), outcome.fault_ranks().end()));
}

v1::Doing Encode(const RankStatus& status) {
  v1::Doing doing;
  doing.set_step(status.step);
  doing.set_phase(status.phase);
  doing.set_last_collective(status.last_collective);
  doing.set_waits_in(status.waits_in);
  return doing;
}

RankStatus Decode(const v1::Doing& doing) {
  return {doing.step(), doing.phase(), doing.last_collective(), doing.waits_in()};
}

v1::BarrierReply Encode(const std::vector<std::string>& values) {
  v1::BarrierReply reply;
  std::string& joined = *reply.mutable_values();
  reply.mutable_sizes()->Reserve(static_cast<int>(values.size()));
  for (const std::string& value : values) {
    joined += value;
    reply.add_sizes(value.size());
  }
  return reply;
}

std::vector<std::string> Decode(const v1::BarrierReply& reply) {
  std::vector<std::string> values;
  values.reserve(reply.sizes_size());
  std::string_view rest = reply.values();
  for (const uint32_t size : reply.sizes())
    rest.remove_prefix(values.emplace_back(rest.substr(0, size)).size());
  return values;
}

v1::PollRequest Encode(const PollRequest& request) {
  v1::PollRequest out;
  out.set_nonce(request.nonce);
  if (request.introduction) *out.mutable_introduction() = Encode(*request.introduction);
  out.set_stop_signal(request.stop_signal);
  out.set_is_leaving(request.is_leaving);
  *out.mutable_round() = Encode(request.round);
  out.set_has_started(request.has_started);
  for (const Member& member : request.running) *out.add_running() = Encode(member);
  for (const Member& member : request.suspended) *out.add_suspended() = Encode(member);
  for (const WorkerExit& exit : request.exits) *out.add_exits() = Encode(exit);
  out.set_events_received(request.events_received);
  return out;
}

PollRequest Decode(const v1::PollRequest& request) {
  PollRequest out = {.nonce = request.nonce(),
                     .stop_signal = request.stop_signal(),
                     .is_leaving = request.is_leaving(),
                     .round = Decode(request.round()),
                     .has_started = request.has_started(),
                     .running = DecodeWorkers(request.running()),
                     .suspended = DecodeWorkers(request.suspended()),
                     .events_received = request.events_received()};
  if (request.has_introduction()) out.introduction = Decode(request.introduction());
  for (const v1::Exit& exit : request.exits()) out.exits.push_back(Decode(exit));
  return out;
}

v1::PollReply Encode(const PollReply& reply) {
  v1::PollReply out;
  out.set_period_seconds(absl::ToDoubleSeconds(reply.period));
  out.set_needs_introduction(reply.needs_introduction);
  out.set_is_dropped(reply.is_dropped);
  out.set_waits_for(reply.waits_for);
  out.set_job_id(reply.job_id);
  if (reply.assignment) *out.mutable_assignment() = Encode(*reply.assignment);
  *out.mutable_server() = Encode(reply.server);
  *out.mutable_round() = Encode(reply.round);
  out.set_stopped_by(reply.stopped_by);
  if (reply.last_group) *out.mutable_last_group() = Encode(*reply.last_group);
  out.set_is_in_round(reply.is_in_round);
  out.set_took_exits(reply.took_exits);
  for (const ClusterEvent& event : reply.events) *out.add_events() = Encode(event);
  out.set_events_received(reply.events_received);
  if (reply.ending) *out.mutable_ending() = Encode(*reply.ending);
  return out;
}

PollReply Decode(const v1::PollReply& reply) {
  PollReply out = {.period = absl::Seconds(reply.period_seconds()),
                   .needs_introduction = reply.needs_introduction(),
                   .is_dropped = reply.is_dropped(),
                   .waits_for = reply.waits_for(),
                   .job_id = reply.job_id(),
                   .server = Decode(reply.server()),
                   .round = Decode(reply.round()),
                   .stopped_by = reply.stopped_by(),
                   .is_in_round = reply.is_in_round(),
                   .took_exits = reply.took_exits(),
                   .events_received = reply.events_received()};
  if (reply.has_assignment()) out.assignment = Decode(reply.assignment());
  if (reply.has_last_group()) out.last_group = Decode(reply.last_group());
  for (const v1::ClusterEvent& event : reply.events()) out.events.push_back(Decode(event));
  if (reply.has_ending()) out.ending = Decode(reply.ending());
  return out;
}

v1::StatusReply Encode(const std::vector<RankInfo>& ranks) {
  v1::StatusReply out;
  for (const RankInfo& info : ranks) {
    v1::StatusReply::Rank& rank = *out.add_ranks();
    *rank.mutable_worker() = Encode(info.member);
    *rank.mutable_doing() = Encode(info.status);
    rank.set_silent_seconds(absl::ToDoubleSeconds(info.silence));
  }
  return out;
}

std::vector<RankInfo> Decode(const v1::StatusReply& reply) {
  std::vector<RankInfo> ranks;
  ranks.reserve(reply.ranks_size());
  for (const v1::StatusReply::Rank& rank : reply.ranks())
    ranks.push_back(
        {Decode(rank.worker()), Decode(rank.doing()), absl::Seconds(rank.silent_seconds())});
  return ranks;
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace lockstep::wire
