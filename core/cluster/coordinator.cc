#include "core/cluster/coordinator.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "absl/time/clock.h"
#include "core/cluster/watchdog.h"
#include "core/cluster/wire.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {
namespace {

using wire::Decode;
using wire::ToGrpc;

constexpr std::chrono::milliseconds kTickPeriod(50);

Instant Now() { return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()); }

class GrpcCoordinator final : public Coordinator, public v1::Coordinator::Service {
 public:
  explicit GrpcCoordinator(const MembershipOptions& options)
      : options_(options), membership_(options, Now()), watchdog_(options.stall_timeout) {}

  ~GrpcCoordinator() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    if (ticker_.joinable()) ticker_.join();
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + kTickPeriod);
  }

  absl::Status Listen(const std::string& listen) {
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or two jobs could share a port.
    builder.AddListeningPort(listen, grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr || port == 0) {
      return absl::UnavailableError("the coordinator cannot listen on " + listen);
    }
    address_ = absl::StrCat(listen.substr(0, listen.rfind(':')), ":", port);
    ticker_ = std::thread([this] { KeepTime(); });
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  void ReportExit(const Member& member, const std::string& how, bool would_repeat) override {
    const std::lock_guard lock(mutex_);
    membership_.Exited(member, how, would_repeat, Now());
    Announce();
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

  grpc::Status Heartbeat(grpc::ServerContext*, const v1::Progress* request,
                         v1::HeartbeatReply* reply) override {
    const std::lock_guard lock(mutex_);
    const absl::Status status = Hear(*request);
    reply->set_heartbeat_seconds(
        absl::ToDoubleSeconds(std::min(options_.heartbeat_timeout / 5, absl::Milliseconds(200))));
    reply->set_ended(membership_.HealthOf(request->generation()).message());
    if (request->generation() == membership_.generation()) {
      reply->set_records_kept(records_kept_);
      reply->set_newcomer_waits(membership_.newcomer_waits());
    }
    return ToGrpc(status);
  }

  grpc::Status Join(grpc::ServerContext* context, const v1::JoinRequest* request,
                    v1::JoinReply* reply) override {
    const absl::StatusOr<Assignment> place = AwaitPlace(*context, *request);
    if (!place.ok()) return ToGrpc(place.status());
    reply->set_generation(place->generation);
    reply->set_rank(place->rank);
    reply->set_size(place->size);
    reply->set_must_stop(place->must_stop);
    return grpc::Status::OK;
  }

  grpc::Status Barrier(grpc::ServerContext* context, const v1::BarrierRequest* request,
                       v1::BarrierReply* reply) override {
    const Arrival arrival = {request->generation(), request->channel(),
                             request->sequence(),   request->name(),
                             request->value(),      absl::Seconds(request->timeout_seconds())};
    std::unique_lock lock(mutex_);
    absl::Status status = membership_.Arrive(Decode(request->worker()), arrival, Now());
    Announce();
    while (status.ok()) {
      if (const std::vector<std::string>* values = membership_.BarrierValues(arrival)) {
        reply->mutable_values()->Assign(values->begin(), values->end());
        break;
      }
      status = membership_.HealthOf(arrival.generation);
      if (status.ok()) status = AwaitChange(lock, *context);
    }
    return ToGrpc(status);
  }

  grpc::Status Report(grpc::ServerContext*, const v1::ReportRequest* request,
                      v1::ReportReply*) override {
    const std::lock_guard lock(mutex_);
    const absl::Status status = Hear(request->progress());
    if (status.ok()) news_.push_back({absl::Now(), News::Report{request->message()}});
    return ToGrpc(status);
  }

  grpc::Status Leave(grpc::ServerContext*, const v1::LeaveRequest* request,
                     v1::LeaveReply*) override {
    const std::lock_guard lock(mutex_);
    absl::Status status = Hear(request->progress());
    if (status.ok()) {
      status = membership_.Leave(Decode(request->progress().worker()), Decode(request->outcome()),
                                 Now());
    }
    Announce();
    return ToGrpc(status);
  }

  grpc::Status Status(grpc::ServerContext*, const v1::StatusRequest*,
                      v1::StatusReply* reply) override {
    const std::lock_guard lock(mutex_);
    for (const Member& member : group_) {
      v1::StatusReply::Rank& rank = *reply->add_ranks();
      *rank.mutable_worker() = wire::Encode(member);
      *rank.mutable_doing() = wire::Encode(heard_[member.id].status);
      rank.set_silent_seconds(absl::ToDoubleSeconds(Now() - heard_[member.id].at));
    }
    return grpc::Status::OK;
  }

 private:
  struct Heard {
    RankStatus status;
    Instant at;
  };

  absl::StatusOr<Assignment> AwaitPlace(const grpc::ServerContext& context,
                                        const v1::JoinRequest& request) {
    const Member member = Decode(request.progress().worker());
    const int64_t after = request.progress().generation();
    std::unique_lock lock(mutex_);
    LS_TRY(Hear(request.progress()));
    LS_TRY(membership_.Join(member, after, Decode(request.reason()), Now()));
    Announce();
    while (true) {
      LS_TRY_ASSIGN(const std::optional<Assignment> place, membership_.AssignmentOf(member, after));
      if (place) return *place;
      LS_TRY(AwaitChange(lock, context));
    }
  }

  absl::Status AwaitChange(std::unique_lock<std::mutex>& lock, const grpc::ServerContext& context) {
    if (stopping_ || context.IsCancelled()) {
      return absl::UnavailableError("the coordinator stopped waiting");
    }
    changed_.wait_for(lock, kTickPeriod);
    return absl::OkStatus();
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

  // Follows each change to the membership.
  void Announce() {
    for (Decision& decision : membership_.TakeDecisions()) {
      if (const auto* formed = std::get_if<decision::Formed>(&decision.what)) {
        group_ = formed->members;
        records_kept_ = 0;
      }
      news_.push_back({absl::Now() - (Now() - decision.at), std::move(decision.what)});
    }
    changed_.notify_all();
  }

  void KeepTime() {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kTickPeriod, [&] { return stopping_; })) {
      membership_.Tick(Now());
      Announce();
      std::vector<RankStatus> ranks;
      ranks.reserve(group_.size());
      for (const Member& member : group_) ranks.push_back(heard_[member.id].status);
      if (auto stall = watchdog_.Look(ranks, Now()))
        news_.push_back({absl::Now(), News::Stall{*std::move(stall)}});
    }
  }

  const MembershipOptions options_;
  std::string address_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Membership membership_;
  Watchdog watchdog_;
  std::vector<Member> group_;  // The latest, by rank.
  std::map<WorkerId, Heard> heard_;
  std::vector<News> news_;
  int64_t records_kept_ = 0;  // Of the latest group.
  bool stopping_ = false;

  std::thread ticker_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(const MembershipOptions& options,
                                                                const std::string& listen) {
  auto coordinator = std::make_unique<GrpcCoordinator>(options);
  LS_TRY(coordinator->Listen(listen));
  return coordinator;
}

}  // namespace lockstep
