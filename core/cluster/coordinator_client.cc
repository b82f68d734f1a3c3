#include "core/cluster/coordinator_client.h"

#include <grpcpp/create_channel.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "absl/synchronization/notification.h"
#include "core/base/fault.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {
namespace {

// For calls that the coordinator answers at once. Also the slack that lets its own timeouts,
// which can name who is missing, come before ours.
constexpr absl::Duration kCallTimeout = absl::Seconds(5);
// Keeps a message well below gRPC's limit of 4 MiB.
constexpr size_t kMaxRecordBytesPerCall = 1 << 20;

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // http_proxy is meant for the internet.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

class GrpcClient final : public CoordinatorClient {
  using Stub = v1::Coordinator::Stub;

 public:
  GrpcClient(const std::string& address, const WorkerId& id)
      : address_(address), stub_(v1::Coordinator::NewStub(OpenChannel(address))) {
    id_.set_host(id.host);
    id_.set_slot(id.slot);
  }

  ~GrpcClient() override { StopHeartbeats(); }

  absl::Status JoinGroup(const Member& self, absl::Duration timeout) {
    v1::JoinRequest request;
    *request.mutable_worker() = id_;
    request.set_pid(self.pid);
    request.set_device(self.device);
    LS_TRY_ASSIGN(group_, Call(&Stub::Join, request, timeout));
    heart_ = std::thread([this] { Beat(); });
    return absl::OkStatus();
  }

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }

  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration timeout) override {
    v1::BarrierRequest request;
    *request.mutable_worker() = id_;
    request.set_sequence(++barriers_);
    request.set_name(name);
    request.set_value(value);
    request.set_timeout_seconds(absl::ToDoubleSeconds(timeout));
    LS_TRY_ASSIGN(const auto reply, Call(&Stub::Barrier, request, timeout + kCallTimeout));
    return std::vector<std::string>(reply.values().begin(), reply.values().end());
  }

  absl::Status health() const override {
    const std::lock_guard lock(mutex_);
    return health_;
  }

  void SetStep(int64_t step) override { step_.store(step, std::memory_order_relaxed); }

  void AddRecord(std::string record) override {
    const std::lock_guard lock(mutex_);
    records_.push_back(std::move(record));
  }

  absl::Status Leave(const absl::Status& outcome) override {
    StopHeartbeats();
    v1::LeaveRequest request;
    request.set_code(static_cast<int>(outcome.code()));
    request.set_message(outcome.message());
    request.set_fault_kind(FaultKindOf(outcome));
    do {
      *request.mutable_progress() = Progress(/*with_records=*/true);
    } while (request.progress().records_size() < std::ssize(records_) &&
             SendHeartbeat(request.progress()).ok());
    // A worker that has done its job can afford to wait for a coordinator that was paused.
    return Call(&Stub::Leave, request, outcome.ok() ? kSetupTimeout : kCallTimeout).status();
  }

 private:
  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             const Request& request, absl::Duration timeout) {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    context.set_wait_for_ready(true);
    Reply reply;
    const grpc::Status answer = ((*stub_).*method)(&context, request, &reply);
    if (answer.ok()) return reply;
    absl::Status status(static_cast<absl::StatusCode>(answer.error_code()), answer.error_message());
    if (!absl::IsAborted(status)) return At("the coordinator at " + address_, status);
    const std::lock_guard lock(mutex_);
    health_.Update(status);
    return status;
  }

  v1::Progress Progress(bool with_records) const {
    v1::Progress progress;
    *progress.mutable_worker() = id_;
    progress.set_step(step_.load(std::memory_order_relaxed));
    const std::lock_guard lock(mutex_);
    progress.set_first_record(first_record_);
    size_t bytes = 0;
    for (const std::string& record : records_) {
      if (!with_records || bytes > kMaxRecordBytesPerCall) break;
      progress.add_records(record);
      bytes += record.size();
    }
    return progress;
  }

  absl::Status SendHeartbeat(const v1::Progress& progress) {
    LS_TRY_ASSIGN(const auto reply, Call(&Stub::Heartbeat, progress, kCallTimeout));
    const std::lock_guard lock(mutex_);
    for (; first_record_ < reply.records_kept() && !records_.empty(); ++first_record_) {
      records_.pop_front();
    }
    return absl::OkStatus();
  }

  // Only rank 0 sends its records; the others hold theirs until the coordinator has them. An
  // unreachable coordinator is no reason to stop training.
  void Beat() {
    while (!stop_.WaitForNotificationWithTimeout(absl::Seconds(group_.heartbeat_seconds()))) {
      SendHeartbeat(Progress(/*with_records=*/rank() == 0)).IgnoreError();
    }
  }

  void StopHeartbeats() {
    if (!heart_.joinable()) return;
    stop_.Notify();
    heart_.join();
  }

  const std::string address_;
  const std::unique_ptr<Stub> stub_;
  v1::WorkerId id_;
  v1::JoinReply group_;
  int64_t barriers_ = 0;
  std::atomic<int64_t> step_ = 0;

  mutable std::mutex mutex_;
  std::deque<std::string> records_;
  int64_t first_record_ = 0;
  absl::Status health_;

  absl::Notification stop_;
  std::thread heart_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorClient>> CoordinatorClient::Join(
    const std::string& address, const Member& self, absl::Duration timeout) {
  auto client = std::make_unique<GrpcClient>(address, self.id);
  LS_TRY(client->JoinGroup(self, timeout));
  return client;
}

}  // namespace lockstep
