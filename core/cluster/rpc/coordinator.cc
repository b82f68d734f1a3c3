#include "core/cluster/rpc/coordinator.h"

#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>

#include <chrono>
#include <mutex>
#include <thread>

#include "absl/time/clock.h"
#include "core/base/random.h"
#include "core/cluster/roster.h"
#include "core/cluster/rpc/call_queue.h"
#include "core/cluster/rpc/listener.h"
#include "core/cluster/rpc/wire.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {
namespace {

using wire::Decode;
using Answer = CallQueue::Answer;

constexpr absl::Duration kTickPeriod = absl::Milliseconds(50);
constexpr int kMaxMessageBytes = 4 << 20;

Instant Now() { return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()); }

Answer AtOnce(const absl::Status& status) {
  return [status] { return status; };
}

void Configure(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Two jobs must not share a port.
  // All ranks call at once, and gRPC would turn away those beyond the first thousand.
  for (const char* limit :
       {"grpc.server.max_pending_requests", "grpc.server.max_pending_requests_hard_limit"})
    builder.AddChannelArgument(limit, 1 << 16);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
  // A job's own processes are never silent for this long, so these close only strangers'
  // connections.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 60'000);
}

class GrpcCoordinator final : public Coordinator {
 public:
  explicit GrpcCoordinator(Roster roster) : roster_(std::move(roster)) {}

  ~GrpcCoordinator() override {
    if (!thread_.joinable()) return;
    listener_.reset();
    {
      const std::lock_guard lock(mutex_);
      calls_->Refuse(absl::UnavailableError("it has stopped"));
    }
    if (server_) {
      server_->GetHealthCheckService()->Shutdown();  // Tells the clients that watch its health.
      server_->Shutdown(absl::ToChronoTime(absl::Now() + kTickPeriod));
    }
    calls_->Close();
    thread_.join();
  }

  absl::Status Listen(const CoordinatorOptions& options) {
    // gRPC answers grpc.health.v1 itself, so a probe needs no token and learns nothing of the job.
    static std::once_flag for_the_process;
    std::call_once(for_the_process, grpc::EnableDefaultHealthCheckService, true);
    grpc::ServerBuilder builder;
    Configure(builder);
    LS_TRY_ASSIGN(listener_, Listener::Open(options.listen, options.access, builder));
    builder.RegisterService(&service_);
    calls_.emplace(builder.AddCompletionQueue(), listener_->job_certificate());
    server_ = builder.BuildAndStart();
    thread_ = std::thread([this] { Run(); });
    if (server_ == nullptr)
      return absl::UnavailableError(
          "the coordinator cannot start; is --tls-key the certificate's?");
    address_ = listener_->address();

    using Service = v1::Coordinator::AsyncService;
    const std::lock_guard lock(mutex_);
    const auto serve = [&](auto accept, auto handle) {
      calls_->Serve(service_, accept, std::bind_front(handle, this));
    };
    serve(&Service::RequestPoll, &GrpcCoordinator::Poll);
    serve(&Service::RequestHeartbeat, &GrpcCoordinator::Heartbeat);
    serve(&Service::RequestJoin, &GrpcCoordinator::Join);
    serve(&Service::RequestBarrier, &GrpcCoordinator::Barrier);
    serve(&Service::RequestLeave, &GrpcCoordinator::Leave);
    serve(&Service::RequestStatus, &GrpcCoordinator::Status);
    server_->GetHealthCheckService()->SetServingStatus(v1::Coordinator::service_full_name(), true);
    listener_->Start();
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  bool has_other_machines() const override {
    const std::lock_guard lock(mutex_);
    return roster_.has_other_machines(Now());
  }

  void NoteExit(const Member& member, const std::string& how, bool would_repeat) override {
    const std::lock_guard lock(mutex_);
    roster_.round_state()->membership().Exited(member, how, would_repeat, Now());
    calls_->AnswerWaiting();
  }

 private:
  // The handlers of the calls run under the mutex. Each looks at the waiting calls only if it may
  // have changed their answers; doing so always would cost the square of the number of ranks.

  Answer Poll(const v1::PollRequest& request, v1::PollReply& reply) {
    const absl::StatusOr<PollReply> answer = roster_.Poll(Decode(request), Now());
    if (answer.ok()) reply = wire::Encode(*answer);
    if (request.exits_size() > 0 || request.is_leaving()) calls_->AnswerWaiting();
    return AtOnce(answer.status());
  }

  // Every call that carries a worker's progress counts as a heartbeat.
  absl::StatusOr<std::shared_ptr<RoundState>> NoteProgress(const v1::Progress& progress) {
    const Member member = Decode(progress.worker());
    LS_TRY_ASSIGN(std::shared_ptr<RoundState> round_state, roster_.RoundStateOf(member));
    LS_TRY(round_state->Heartbeat(member, Decode(progress.doing()), Now()));
    return round_state;
  }

  Answer Heartbeat(const v1::Progress& request, v1::HeartbeatReply& reply) {
    const auto round_state = NoteProgress(request);
    if (!round_state.ok()) return AtOnce(round_state.status());
    const Membership& membership = (*round_state)->membership();
    reply.set_heartbeat_seconds(absl::ToDoubleSeconds((*round_state)->HeartbeatPeriod()));
    reply.set_ended(membership.HealthOf(request.generation()).message());
    reply.set_newcomer_waits(reply.ended().empty() && membership.newcomer_waits());
    return AtOnce(absl::OkStatus());
  }

  Answer Join(const v1::JoinGroupRequest& request, v1::JoinGroupReply& reply) {
    const Member member = Decode(request.progress().worker());
    const int64_t after = request.progress().generation();
    const auto heard = NoteProgress(request.progress());
    if (!heard.ok()) return AtOnce(heard.status());
    const absl::Status status =
        (*heard)->membership().Join(member, after, Decode(request.reason()), Now());
    if (!status.ok()) return AtOnce(status);
    if ((*heard)->PublishDecisions(Now())) calls_->AnswerWaiting();
    return [round_state = *heard, member, after, &reply]() -> std::optional<absl::Status> {
      LS_TRY_ASSIGN(const std::optional<Assignment> assignment,
                    round_state->membership().AssignmentOf(member, after));
      if (!assignment) return std::nullopt;
      reply.set_generation(assignment->generation);
      reply.set_rank(assignment->rank);
      reply.set_size(assignment->size);
      reply.set_must_stop(assignment->must_stop);
      reply.set_must_wait(assignment->must_wait);
      return absl::OkStatus();
    };
  }

  Answer Barrier(const v1::BarrierRequest& request, v1::BarrierReply& reply) {
    const Member member = Decode(request.worker());
    const auto found = roster_.RoundStateOf(member);
    if (!found.ok()) return AtOnce(found.status());
    const Arrival arrival = {request.generation(), request.channel(),
                             request.sequence(),   request.name(),
                             request.value(),      absl::Seconds(request.timeout_seconds())};
    Membership& membership = (*found)->membership();
    const absl::Status status = membership.Arrive(member, arrival, Now());
    if ((*found)->PublishDecisions(Now()) || membership.BarrierValues(arrival) != nullptr)
      calls_->AnswerWaiting();
    if (!status.ok()) return AtOnce(status);
    return [round_state = *found, arrival, &reply]() -> std::optional<absl::Status> {
      if (const std::vector<std::string>* values =
              round_state->membership().BarrierValues(arrival)) {
        reply = wire::Encode(*values);
        return absl::OkStatus();
      }
      LS_TRY(round_state->membership().HealthOf(arrival.generation));
      return std::nullopt;
    };
  }

  Answer Leave(const v1::LeaveRequest& request, v1::LeaveReply&) {
    const auto round_state = NoteProgress(request.progress());
    if (!round_state.ok()) return AtOnce(round_state.status());
    const absl::Status status =
        (*round_state)
            ->membership()
            .Leave(Decode(request.progress().worker()), Decode(request.outcome()), Now(),
                   static_cast<ExitReason>(request.exit_reason()));
    (*round_state)->PublishDecisions(Now());
    calls_->AnswerWaiting();
    return AtOnce(status);
  }

  Answer Status(const v1::StatusRequest&, v1::StatusReply& reply) {
    if (roster_.round_state()) reply = wire::Encode(roster_.round_state()->DescribeRanks(Now()));
    return AtOnce(absl::OkStatus());
  }

  // Runs on the coordinator's one thread, and takes the mutex for each event.
  void Run() {
    Instant next_tick = Now() + kTickPeriod;
    while (const auto event = calls_->Await(std::max(next_tick - Now(), absl::ZeroDuration()))) {
      const std::lock_guard lock(mutex_);
      calls_->Handle(*event);
      if (Now() < next_tick) continue;
      roster_.Tick(Now());
      calls_->AnswerWaiting();
      next_tick = Now() + kTickPeriod;
    }
  }

  std::string address_;
  mutable std::mutex mutex_;
  Roster roster_;

  v1::Coordinator::AsyncService service_;
  std::optional<CallQueue> calls_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
  std::thread thread_;
};

absl::StatusOr<std::unique_ptr<Coordinator>> Open(Roster roster,
                                                  const CoordinatorOptions& options) {
  auto coordinator = std::make_unique<GrpcCoordinator>(std::move(roster));
  LS_TRY(coordinator->Listen(options));
  return coordinator;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Serve(const CoordinatorOptions& options) {
  // Counting from the time keeps the node numbers above those of any earlier coordinator.
  return Open(Roster({.wall_clock = absl::Now,
                      .random = FreshNonce,
                      .server_host = options.server_host,
                      .server_nonce = options.server_nonce,
                      .log = options.log},
                     absl::ToUnixMicros(absl::Now())),
              options);
}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(const MembershipOptions& membership,
                                                                const CoordinatorOptions& options) {
  return Open(Roster({.wall_clock = absl::Now, .random = FreshNonce}, membership, Now()), options);
}

}  // namespace lockstep
