#include "core/cluster/coordinator.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/base/fault.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kTickPeriod(50);

Instant Now() { return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()); }

WorkerId FromProto(const v1::WorkerId& id) { return {id.host(), id.slot()}; }

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

class GrpcCoordinator final : public Coordinator, public v1::Coordinator::Service {
 public:
  explicit GrpcCoordinator(const MembershipOptions& options)
      : options_(options), membership_(options, Now()) {}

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

  void ReportExit(const WorkerId& id, const std::string& how) override {
    const std::lock_guard lock(mutex_);
    membership_.Exited(id, how);
    changed_.notify_all();
  }

  Membership Snapshot() const override {
    const std::lock_guard lock(mutex_);
    return membership_;
  }

  absl::Time formed_at() const override {
    const std::lock_guard lock(mutex_);
    return formed_at_;
  }

  std::vector<std::string> TakeRecords() override {
    const std::lock_guard lock(mutex_);
    return std::exchange(records_, {});
  }

  grpc::Status Join(grpc::ServerContext* context, const v1::JoinRequest* request,
                    v1::JoinReply* reply) override {
    const WorkerId id = FromProto(request->worker());
    std::unique_lock lock(mutex_);
    absl::Status status = membership_.Join({id, request->pid(), request->device()}, Now());
    if (membership_.generation() > 0) formed_at_ = std::min(formed_at_, absl::Now());
    if (status.ok()) status = Await(lock, *context, [&] { return membership_.generation() > 0; });
    if (!status.ok()) return ToGrpc(status);
    reply->set_generation(membership_.generation());
    reply->set_rank(*membership_.RankOf(id));
    reply->set_size(options_.ranks);
    reply->set_heartbeat_seconds(
        absl::ToDoubleSeconds(std::min(options_.heartbeat_timeout / 5, absl::Milliseconds(200))));
    return grpc::Status::OK;
  }

  grpc::Status Heartbeat(grpc::ServerContext*, const v1::Progress* request,
                         v1::HeartbeatReply* reply) override {
    const std::lock_guard lock(mutex_);
    const absl::Status status =
        membership_.Heartbeat(FromProto(request->worker()), request->step(), Now());
    if (!absl::IsNotFound(status)) KeepRecords(*request);
    reply->set_records_kept(records_kept_);
    return ToGrpc(status);
  }

  grpc::Status Barrier(grpc::ServerContext* context, const v1::BarrierRequest* request,
                       v1::BarrierReply* reply) override {
    const auto values = [&] { return membership_.BarrierValues(request->sequence()); };
    std::unique_lock lock(mutex_);
    absl::Status status =
        membership_.Arrive(FromProto(request->worker()), request->sequence(), request->name(),
                           request->value(), absl::Seconds(request->timeout_seconds()), Now());
    if (status.ok()) status = Await(lock, *context, [&] { return values() != nullptr; });
    if (status.ok()) reply->mutable_values()->Assign(values()->begin(), values()->end());
    return ToGrpc(status);
  }

  grpc::Status Leave(grpc::ServerContext*, const v1::LeaveRequest* request,
                     v1::LeaveReply*) override {
    const v1::Progress& progress = request->progress();
    const absl::Status outcome =
        AsFault(request->fault_kind(),
                {static_cast<absl::StatusCode>(request->code()), request->message()});
    const std::lock_guard lock(mutex_);
    const absl::Status status =
        membership_.Leave(FromProto(progress.worker()), progress.step(), outcome);
    if (status.ok()) KeepRecords(progress);
    changed_.notify_all();
    return ToGrpc(status);
  }

 private:
  // Announces the caller's change of state, then waits for `done`.
  template <typename Predicate>
  absl::Status Await(std::unique_lock<std::mutex>& lock, const grpc::ServerContext& context,
                     Predicate done) {
    changed_.notify_all();
    while (!done()) {
      LS_TRY(membership_.health());
      if (stopping_ || context.IsCancelled()) {
        return absl::UnavailableError("the coordinator stopped waiting");
      }
      changed_.wait_for(lock, kTickPeriod);
    }
    return absl::OkStatus();
  }

  void KeepRecords(const v1::Progress& progress) {
    int64_t position = progress.first_record();
    for (const std::string& record : progress.records()) {
      if (position++ != records_kept_) continue;
      records_.push_back(record);
      ++records_kept_;
    }
  }

  void KeepTime() {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kTickPeriod, [&] { return stopping_; })) {
      membership_.Tick(Now());
    }
  }

  const MembershipOptions options_;
  std::string address_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Membership membership_;
  std::vector<std::string> records_;
  int64_t records_kept_ = 0;
  absl::Time formed_at_ = absl::InfiniteFuture();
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
