#include "core/cluster/rpc/coordinator_client.h"

#include <filesystem>
#include <thread>

#include "absl/synchronization/notification.h"
#include "core/base/resources.h"
#include "core/cluster/rpc/address.h"
#include "core/cluster/rpc/caller.h"

namespace lockstep {
namespace {

using Stub = Caller::Stub;

// The timeout of a Leave in good order. If the call fails, the launcher passes on the exit reason.
constexpr absl::Duration kExitTimeout = absl::Seconds(1);

// Ranks with the same result can share memory. That is set up over Unix sockets, which do not cross
// network namespaces.
std::string MachineOf(const Member& self) {
  std::error_code ignored;
  return absl::StrCat(self.id.host, " ", MachineId(), " ",
                      std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

class GrpcClient final : public CoordinatorClient {
 public:
  GrpcClient(const std::string& address, const Member& self, Options options)
      : options_(std::move(options)),
        caller_(address, options_.access),
        self_(wire::Encode(self)),
        machine_(MachineOf(self)),
        heartbeat_thread_([this] { SendHeartbeats(); }) {}

  ~GrpcClient() override {
    stop_.Notify();
    caller_.Cancel();
    heartbeat_thread_.join();
  }

  absl::StatusOr<Group> Join(const absl::Status& reason, absl::Duration timeout) override {
    v1::JoinGroupRequest request;
    *request.mutable_progress() = Progress();
    *request.mutable_reason() = wire::Encode(reason);
    LS_TRY_ASSIGN(const auto reply, caller_.CallWithRetry(&Stub::Join, request, timeout));
    const Assignment assignment = {reply.generation(), reply.rank(), reply.size(),
                                   reply.must_stop(), reply.must_wait()};
    NetworkLocation where = {.machine = machine_,
                             .coordinator = caller_.peer(),
                             .has_remote_peers = options_.has_remote_peers,
                             .is_insecure = options_.access.token.empty(),
                             .path_timeout = options_.path_timeout};
    // If the route has gone already, the group will fail soon anyway.
    where.own = OwnAddressTowards(where.coordinator).value_or(where.own);
    const std::lock_guard lock(mutex_);
    group_ = {.assignment = assignment};
    return Group{assignment, std::make_shared<Channel>(*this, assignment, where, 0),
                 std::make_shared<Channel>(*this, assignment, where, 1)};
  }

  bool newcomer_waits() const override {
    const std::lock_guard lock(mutex_);
    return group_.newcomer_waits;
  }

  void GiveUp() override {
    caller_.Cancel();
    const std::lock_guard lock(mutex_);
    group_.health.Update(absl::AbortedError("the wait for the coordinator has been given up"));
  }

  absl::Status Leave(const absl::Status& outcome, ExitReason exit_reason) override {
    v1::LeaveRequest request;
    *request.mutable_progress() = Progress();
    *request.mutable_outcome() = wire::Encode(outcome);
    request.set_exit_reason(static_cast<v1::ExitReason>(exit_reason));
    return caller_.CallWithRetry(&Stub::Leave, request, outcome.ok() ? kExitTimeout : kCallTimeout)
        .status();
  }

 private:
  // What belongs to this worker's latest group.
  struct GroupState {
    Assignment assignment;
    absl::Status health;
    bool newcomer_waits = false;
  };

  class Channel final : public Rendezvous {
   public:
    Channel(GrpcClient& client, Assignment assignment, NetworkLocation where, int index)
        : client_(client), assignment_(assignment), where_(std::move(where)), index_(index) {}

    int rank() const override { return assignment_.rank; }
    int size() const override { return assignment_.size; }
    NetworkLocation location() const override { return where_; }

    absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                      absl::Duration timeout) override {
      v1::BarrierRequest request;
      *request.mutable_worker() = client_.self_;
      request.set_generation(assignment_.generation);
      request.set_channel(index_);
      request.set_sequence(++barriers_);
      request.set_name(name);
      request.set_value(value);
      request.set_timeout_seconds(absl::ToDoubleSeconds(timeout));
      NoteBarrier(name);
      const auto reply =
          client_.caller_.CallWithRetry(&Stub::Barrier, request, timeout + kCallTimeout);
      NoteBarrier("");
      if (reply.ok()) return wire::Decode(*reply);
      // Whatever kept this rank from the barrier, its group cannot go on.
      absl::Status ended = absl::AbortedError(reply.status().message());
      client_.MarkEnded(assignment_.generation, ended);
      return ended;
    }

    absl::Status health() const override {
      const std::lock_guard lock(client_.mutex_);
      if (client_.group_.assignment.generation == assignment_.generation)
        return client_.group_.health;
      return absl::AbortedError("the group has ended");
    }

   private:
    void NoteBarrier(std::string_view name) {
      const std::lock_guard lock(client_.mutex_);
      if (index_ == 0) client_.barrier_ = name;
    }

    GrpcClient& client_;
    const Assignment assignment_;
    const NetworkLocation where_;
    const int index_;
    int64_t barriers_ = 0;
  };

  void MarkEnded(int64_t generation, const absl::Status& reason) {
    const std::lock_guard lock(mutex_);
    if (generation == group_.assignment.generation) group_.health.Update(reason);
  }

  v1::Progress Progress() const {
    v1::Progress progress;
    *progress.mutable_worker() = self_;
    RankStatus status = options_.doing ? options_.doing() : RankStatus();
    const std::lock_guard lock(mutex_);
    if (!barrier_.empty()) status.waits_in = "barrier '" + barrier_ + "'";
    *progress.mutable_doing() = wire::Encode(status);
    progress.set_generation(group_.assignment.generation);
    return progress;
  }

  void HandleHeartbeatReply(int64_t generation, const v1::HeartbeatReply& reply) {
    const std::lock_guard lock(mutex_);
    if (generation != group_.assignment.generation) return;
    if (!reply.ended().empty()) group_.health.Update(absl::AbortedError(reply.ended()));
    group_.newcomer_waits = reply.newcomer_waits() || !reply.ended().empty();
  }

  // An unreachable coordinator is no reason to stop training.
  void SendHeartbeats() {
    absl::Duration period = absl::Milliseconds(100);
    do {
      const v1::Progress progress = Progress();
      const auto reply = caller_.Try(&Stub::Heartbeat, progress, kCallTimeout);
      if (reply.ok()) {
        period = absl::Seconds(reply->heartbeat_seconds());
        HandleHeartbeatReply(progress.generation(), *reply);
      } else if (absl::IsNotFound(reply.status())) {
        MarkEnded(progress.generation(), absl::AbortedError(reply.status().message()));
      }
    } while (!stop_.WaitForNotificationWithTimeout(period));
  }

  const Options options_;
  Caller caller_;
  const v1::Worker self_;
  const std::string machine_;

  mutable std::mutex mutex_;
  GroupState group_;
  std::string barrier_;  // The barrier that channel 0 waits in, if any.

  absl::Notification stop_;
  std::thread heartbeat_thread_;
};

}  // namespace

std::unique_ptr<CoordinatorClient> CoordinatorClient::Connect(const std::string& address,
                                                              const Member& self, Options options) {
  return std::make_unique<GrpcClient>(address, self, std::move(options));
}

absl::StatusOr<std::vector<RankInfo>> QueryStatus(const std::string& address, const Access& access,
                                                  absl::Duration timeout) {
  LS_TRY_ASSIGN(
      const v1::StatusReply reply,
      At("no answer", Caller(address, access).Try(&Stub::Status, v1::StatusRequest(), timeout)));
  return wire::Decode(reply);
}

}  // namespace lockstep
