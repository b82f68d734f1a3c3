#include "core/cluster/rpc/machine_link.h"

#include <condition_variable>
#include <thread>

#include "core/cluster/event_wire.h"
#include "core/cluster/rpc/caller.h"

namespace lockstep {
namespace {

constexpr absl::Duration kFarewellTimeout = absl::Seconds(1);

v1::JoinRequest Encode(const JoinRequest& join_request) {
  v1::JoinRequest out;
  out.set_host(join_request.host);
  out.set_ranks(join_request.ranks);
  if (join_request.task) out.set_task(*join_request.task);
  out.set_min_machines(join_request.min_machines);
  out.set_max_machines(join_request.max_machines);
  out.set_is_elastic(join_request.is_elastic);
  out.set_heartbeat_timeout_seconds(absl::ToDoubleSeconds(join_request.heartbeat_timeout));
  for (const auto& [key, value, file] : join_request.facts) {
    v1::JoinRequest::Fact& fact = *out.add_facts();
    fact.set_key(key);
    fact.set_value(value);
    fact.set_file(file);
  }
  out.set_run(join_request.run);
  out.set_progress(join_request.progress);
  out.set_starting_point(join_request.starting_point);
  out.set_job_id(join_request.job_id);
  return out;
}

NodeAssignment Decode(const v1::NodeAssignment& assignment) {
  const v1::JobAgreement& agreement = assignment.agreement();
  return {assignment.node(),
          {agreement.job_id(), agreement.leader(), agreement.starting_point(), agreement.run(),
           agreement.machines(), agreement.ranks(), agreement.max_ranks()}};
}

bool IsRefusal(const absl::Status& error) {
  return absl::IsInvalidArgument(error) || absl::IsFailedPrecondition(error) ||
         absl::IsUnauthenticated(error) || absl::IsUnimplemented(error);
}

class GrpcLink final : public MachineLink {
 public:
  GrpcLink(const std::string& address, const Access& access, uint64_t nonce,
           const JoinRequest& join_request, std::function<void()> on_change)
      : caller_(address, access), on_change_(std::move(on_change)) {
    request_.set_nonce(nonce);
    *introduction_.mutable_join_request() = Encode(join_request);
    thread_ = std::thread([this] { Talk(); });
  }

  ~GrpcLink() override {
    std::unique_lock lock(mutex_);
    request_.set_is_leaving(true);
    lock.unlock();
    Refresh(kFarewellTimeout);
    lock.lock();
    is_closing_ = true;
    lock.unlock();
    changed_.notify_all();
    caller_.Cancel();
    thread_.join();
  }

  View Look() override {
    const std::lock_guard lock(mutex_);
    View view = view_;
    view_.events.clear();
    return view;
  }

  int AskFor(const Round& round) override {
    const std::lock_guard lock(mutex_);
    v1::Round& asked = *request_.mutable_round();
    asked.set_number(asked.number() == 0 && missed_number_ > 0 ? missed_number_
                                                               : asked.number() + 1);
    asked.set_name(round.name);
    round.min_ranks ? asked.set_min_ranks(*round.min_ranks) : asked.clear_min_ranks();
    asked.set_max_restarts(round.max_restarts);
    asked.set_stall_timeout_seconds(absl::ToDoubleSeconds(round.stall_timeout));
    asked.set_takes_newcomers(round.takes_newcomers);
    request_.clear_running();
    request_.clear_suspended();
    request_.clear_exits();
    request_.clear_events_received();
    request_.clear_has_started();
    if (missed_number_ == 0) introduction_.clear_last_group();
    view_.is_in_round = false;
    view_.events.clear();
    view_.ending.reset();
    Hurry();
    return asked.number();
  }

  void TellOfWorkers(const std::vector<Member>& running, const std::vector<Member>& suspended,
                     const std::vector<WorkerExit>& exits) override {
    const std::lock_guard lock(mutex_);
    request_.set_has_started(true);
    request_.clear_running();
    for (const Member& member : running) *request_.add_running() = wire::Encode(member);
    request_.clear_suspended();
    for (const Member& member : suspended) *request_.add_suspended() = wire::Encode(member);
    for (const auto& [member, how, would_repeat, exit_reason] : exits) {
      v1::Exit& exit = *request_.add_exits();
      *exit.mutable_worker() = wire::Encode(member);
      exit.set_how(how);
      exit.set_would_repeat(would_repeat);
      if (exit_reason) exit.set_exit_reason(static_cast<v1::ExitReason>(*exit_reason));
    }
    if (!exits.empty()) Hurry();
  }

  void TellOfStop(const std::string& signal) override {
    const std::lock_guard lock(mutex_);
    request_.set_stop_signal(signal);
    Hurry();
  }

  void Refresh(absl::Duration patience) override {
    std::unique_lock lock(mutex_);
    const int64_t next = begun_ + 1;
    Hurry();
    changed_.wait_for(lock, absl::ToChronoMicroseconds(patience),
                      [&] { return done_ >= next || has_ended_; });
  }

 private:
  void Hurry() {
    is_hurried_ = true;
    changed_.notify_all();
  }

  void Talk() {
    std::unique_lock lock(mutex_);
    while (!is_closing_ && !has_ended_) {
      v1::PollRequest request = request_;
      if (needs_introduction_ && !request.is_leaving())
        *request.mutable_introduction() = introduction_;
      is_hurried_ = false;
      ++begun_;
      lock.unlock();
      const absl::StatusOr<v1::PollReply> reply =
          caller_.Try(&Caller::Stub::Poll, request, kCallTimeout);
      lock.lock();
      view_.trouble = reply.status();
      // A job that is under way is not given up because another's coordinator has taken the port.
      const bool is_another_jobs =
          view_.is_in_round && (needs_introduction_ || absl::IsUnauthenticated(reply.status()));
      if (IsRefusal(reply.status()) && !is_another_jobs) view_.refusal = reply.status();
      if (!view_.refusal.ok() || (reply.ok() && Hear(request, *reply))) on_change_();
      has_ended_ = !view_.refusal.ok() || view_.is_dropped || request.is_leaving();
      ++done_;
      changed_.notify_all();
      changed_.wait_for(lock, absl::ToChronoMicroseconds(period_),
                        [&] { return is_hurried_ || is_closing_ || has_ended_; });
    }
  }

  // True if the launcher should look at once.
  bool Hear(const v1::PollRequest& request, const v1::PollReply& reply) {
    period_ = absl::Seconds(reply.period_seconds());
    view_.has_heard = true;
    view_.waits_for = reply.waits_for();
    needs_introduction_ = reply.needs_introduction();
    if (needs_introduction_) {
      request_.clear_events_received();
      is_hurried_ |= !request.has_introduction();
      return false;
    }
    view_.is_dropped = reply.is_dropped();

    view_.stopped_by = reply.stopped_by();
    // Or a spare machine would start a job of its own at a coordinator that has restarted.
    if (reply.job_id() != 0) introduction_.mutable_join_request()->set_job_id(reply.job_id());
    if (reply.has_last_group()) *introduction_.mutable_last_group() = reply.last_group();
    if (!reply.has_assignment()) return view_.is_dropped;
    *introduction_.mutable_server() = reply.server();
    if (!view_.assignment) {
      view_.assignment = Decode(reply.assignment());
      *introduction_.mutable_assignment() = reply.assignment();
      missed_number_ = reply.round().number();
      if (missed_number_ > 0) view_.missed_round = reply.round().name();
      return true;
    }
    if (!reply.is_in_round() || request.round().number() != request_.round().number()) return false;
    if (reply.took_exits()) request_.mutable_exits()->DeleteSubrange(0, request.exits_size());
    request_.set_events_received(reply.events_received());
    for (const v1::ClusterEvent& events : reply.events()) {
      if (events.has_formed()) *introduction_.mutable_last_group() = events.formed();
      view_.events.push_back(wire::Decode(events));
    }
    const bool ends = reply.has_ending() && !view_.ending;
    if (reply.has_ending()) view_.ending = wire::Decode(reply.ending());
    return !std::exchange(view_.is_in_round, true) || ends || reply.events_size() > 0;
  }

  Caller caller_;
  const std::function<void()> on_change_;

  std::mutex mutex_;
  std::condition_variable changed_;
  v1::PollRequest request_;
  v1::PollRequest::Introduction introduction_;
  bool needs_introduction_ = true;
  int missed_number_ = 0;
  View view_;
  absl::Duration period_ = absl::Milliseconds(50);
  int64_t begun_ = 0;  // Calls.
  int64_t done_ = 0;
  bool is_hurried_ = false;
  bool is_closing_ = false;
  bool has_ended_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<MachineLink> MachineLink::Connect(const std::string& address, const Access& access,
                                                  uint64_t nonce, const JoinRequest& join_request,
                                                  std::function<void()> on_change) {
  return std::make_unique<GrpcLink>(address, access, nonce, join_request, std::move(on_change));
}

}  // namespace lockstep
