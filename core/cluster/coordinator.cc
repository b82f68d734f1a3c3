#include "core/cluster/coordinator.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <map>
#include <mutex>
#include <thread>

#include "absl/time/clock.h"
#include "core/cluster/call_queue.h"
#include "core/cluster/watchdog.h"
#include "core/cluster/wire.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {
namespace {

using wire::Decode;
using Answer = CallQueue::Answer;

constexpr absl::Duration kTickPeriod = absl::Milliseconds(50);

Instant Now() { return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()); }

Answer AtOnce(const absl::Status& status) {
  return [status] { return status; };
}

// Large groups beat more slowly, to keep to about 1,000 calls a second.
absl::Duration HeartbeatPeriod(const MembershipOptions& options) {
  return std::min(options.heartbeat_timeout / 5, absl::Milliseconds(std::max(200, options.ranks)));
}

class GrpcCoordinator final : public Coordinator {
 public:
  explicit GrpcCoordinator(const MembershipOptions& options)
      : options_(options), membership_(options, Now()), watchdog_(options.stall_timeout) {}

  ~GrpcCoordinator() override {
    if (!thread_.joinable()) return;
    {
      const std::lock_guard lock(mutex_);
      calls_->Refuse(absl::UnavailableError("the coordinator stopped waiting"));
    }
    if (server_) server_->Shutdown(absl::ToChronoTime(absl::Now() + kTickPeriod));
    calls_->Close();
    thread_.join();
  }

  absl::Status Listen(const std::string& listen) {
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or two jobs could share a port.
    builder.AddListeningPort(listen, grpc::InsecureServerCredentials(), &port);
    // All ranks call at once, and gRPC would turn away those beyond the first thousand.
    for (const char* limit :
         {"grpc.server.max_pending_requests", "grpc.server.max_pending_requests_hard_limit"})
      builder.AddChannelArgument(limit, 1000 + 4 * options_.ranks);
    builder.RegisterService(&service_);
    calls_.emplace(builder.AddCompletionQueue());
    server_ = builder.BuildAndStart();
    thread_ = std::thread([this] { Serve(); });
    if (server_ == nullptr || port == 0) {
      return absl::UnavailableError("the coordinator cannot listen on " + listen);
    }
    address_ = absl::StrCat(listen.substr(0, listen.rfind(':')), ":", port);
    using Service = v1::Coordinator::AsyncService;
    const std::lock_guard lock(mutex_);
    const auto serve = [&](auto accept, auto handle) {
      calls_->Serve(service_, accept, std::bind_front(handle, this));
    };
    serve(&Service::RequestHeartbeat, &GrpcCoordinator::Heartbeat);
    serve(&Service::RequestJoin, &GrpcCoordinator::Join);
    serve(&Service::RequestBarrier, &GrpcCoordinator::Barrier);
    serve(&Service::RequestReport, &GrpcCoordinator::Report);
    serve(&Service::RequestLeave, &GrpcCoordinator::Leave);
    serve(&Service::RequestStatus, &GrpcCoordinator::Status);
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  void ReportExit(const Member& member, const std::string& how, bool would_repeat) override {
    const std::lock_guard lock(mutex_);
    membership_.Exited(member, how, would_repeat, Now());
    Announce(/*may_concern_all=*/true);
  }

  void ReportSuspension(const Member& member) override {
    const std::lock_guard lock(mutex_);
    membership_.Suspended(member, Now());
  }

  void StopReplacing() override {
    const std::lock_guard lock(mutex_);
    membership_.StopReplacing();
  }

  std::optional<Ending> ending() const override {
    const std::lock_guard lock(mutex_);
    return membership_.ending();
  }

  std::vector<News> TakeNews() override {
    const std::lock_guard lock(mutex_);
    return std::exchange(news_, {});
  }

 private:
  struct Heard {
    RankStatus status;
    Instant at;
  };

  // The calls. These and all that follows run under the mutex.
  Answer Heartbeat(const v1::Progress& request, v1::HeartbeatReply& reply) {
    const absl::Status status = Hear(request);
    reply.set_heartbeat_seconds(absl::ToDoubleSeconds(HeartbeatPeriod(options_)));
    reply.set_ended(membership_.HealthOf(request.generation()).message());
    if (request.generation() == membership_.generation()) {
      reply.set_records_kept(records_kept_);
      reply.set_newcomer_waits(membership_.newcomer_waits());
    }
    return AtOnce(status);
  }

  Answer Join(const v1::JoinRequest& request, v1::JoinReply& reply) {
    const Member member = Decode(request.progress().worker());
    const int64_t after = request.progress().generation();
    absl::Status status = Hear(request.progress());
    if (status.ok()) status = membership_.Join(member, after, Decode(request.reason()), Now());
    if (!status.ok()) return AtOnce(status);
    Announce(/*may_concern_all=*/false);
    return [this, member, after, &reply]() -> std::optional<absl::Status> {
      LS_TRY_ASSIGN(const std::optional<Assignment> place, membership_.AssignmentOf(member, after));
      if (!place) return std::nullopt;
      reply.set_generation(place->generation);
      reply.set_rank(place->rank);
      reply.set_size(place->size);
      reply.set_must_stop(place->must_stop);
      return absl::OkStatus();
    };
  }

  Answer Barrier(const v1::BarrierRequest& request, v1::BarrierReply& reply) {
    const Arrival arrival = {request.generation(), request.channel(),
                             request.sequence(),   request.name(),
                             request.value(),      absl::Seconds(request.timeout_seconds())};
    const absl::Status status = membership_.Arrive(Decode(request.worker()), arrival, Now());
    Announce(/*may_concern_all=*/membership_.BarrierValues(arrival) != nullptr);
    if (!status.ok()) return AtOnce(status);
    return [this, arrival, &reply]() -> std::optional<absl::Status> {
      if (const std::vector<std::string>* values = membership_.BarrierValues(arrival)) {
        reply = wire::Encode(*values);
        return absl::OkStatus();
      }
      LS_TRY(membership_.HealthOf(arrival.generation));
      return std::nullopt;
    };
  }

  Answer Report(const v1::ReportRequest& request, v1::ReportReply&) {
    const absl::Status status = Hear(request.progress());
    if (status.ok()) news_.push_back({absl::Now(), News::Report{request.message()}});
    return AtOnce(status);
  }

  Answer Leave(const v1::LeaveRequest& request, v1::LeaveReply&) {
    absl::Status status = Hear(request.progress());
    if (status.ok())
      status =
          membership_.Leave(Decode(request.progress().worker()), Decode(request.outcome()), Now());
    Announce(/*may_concern_all=*/true);
    return AtOnce(status);
  }

  Answer Status(const v1::StatusRequest&, v1::StatusReply& reply) {
    for (const Member& member : group_) {
      v1::StatusReply::Rank& rank = *reply.add_ranks();
      *rank.mutable_worker() = wire::Encode(member);
      *rank.mutable_doing() = wire::Encode(heard_[member.id].status);
      rank.set_silent_seconds(absl::ToDoubleSeconds(Now() - heard_[member.id].at));
    }
    return AtOnce(absl::OkStatus());
  }

  absl::Status Hear(const v1::Progress& progress) {
    LS_TRY(membership_.Heartbeat(Decode(progress.worker()), progress.doing().step(), Now()));
    heard_[Decode(progress.worker()).id] = {Decode(progress.doing()), Now()};
    if (progress.generation() != membership_.generation()) return absl::OkStatus();
    int64_t position = progress.first_record();
    for (const std::string& record : progress.records()) {
      if (position++ != records_kept_) continue;
      news_.push_back({absl::Now(), News::Record{record}});
      ++records_kept_;
    }
    return absl::OkStatus();
  }

  // Follows each change to the membership. Looking at all waiting calls after each would take time
  // that grows with the square of the ranks.
  void Announce(bool may_concern_all) {
    for (Decision& decision : membership_.TakeDecisions()) {
      may_concern_all = true;
      if (const auto* formed = std::get_if<decision::Formed>(&decision.what)) {
        group_ = formed->members;
        records_kept_ = 0;
      }
      news_.push_back({absl::Now() - (Now() - decision.at), std::move(decision.what)});
    }
    const bool is_whole = membership_.HealthOf(membership_.generation()).ok();
    if (std::exchange(was_whole_, is_whole) != is_whole || may_concern_all) calls_->AnswerWaiting();
  }

  void Tick() {
    membership_.Tick(Now());
    Announce(/*may_concern_all=*/true);
    std::vector<RankStatus> ranks;
    ranks.reserve(group_.size());
    for (const Member& member : group_) ranks.push_back(heard_[member.id].status);
    if (auto stall = watchdog_.Look(ranks, Now()))
      news_.push_back({absl::Now(), News::Stall{*std::move(stall)}});
  }

  // The one thread, which takes the mutex for each event.
  void Serve() {
    Instant next_tick = Now() + kTickPeriod;
    while (const auto event = calls_->Await(std::max(next_tick - Now(), absl::ZeroDuration()))) {
      const std::lock_guard lock(mutex_);
      calls_->Handle(*event);
      if (Now() < next_tick) continue;
      Tick();
      next_tick = Now() + kTickPeriod;
    }
  }

  const MembershipOptions options_;
  std::string address_;

  mutable std::mutex mutex_;

  Membership membership_;
  Watchdog watchdog_;
  std::vector<Member> group_;  // The latest, by rank.
  std::map<WorkerId, Heard> heard_;
  std::vector<News> news_;
  int64_t records_kept_ = 0;  // Of the latest group.
  bool was_whole_ = false;

  v1::Coordinator::AsyncService service_;
  std::optional<CallQueue> calls_;
  std::unique_ptr<grpc::Server> server_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(const MembershipOptions& options,
                                                                const std::string& listen) {
  auto coordinator = std::make_unique<GrpcCoordinator>(options);
  LS_TRY(coordinator->Listen(listen));
  return coordinator;
}

}  // namespace lockstep
