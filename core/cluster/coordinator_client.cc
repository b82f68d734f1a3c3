#include "core/cluster/coordinator_client.h"

#include <grpcpp/create_channel.h>

#include <deque>
#include <mutex>
#include <thread>

#include "absl/synchronization/notification.h"
#include "core/cluster/wire.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {
namespace {

using Stub = v1::Coordinator::Stub;

// For calls that the coordinator answers at once. Also the slack that lets its own timeouts,
// which can name who is missing, come before ours.
constexpr absl::Duration kCallTimeout = absl::Seconds(5);
// Keeps a message well below gRPC's limit of 4 MiB.
constexpr size_t kMaxRecordBytesPerCall = 1 << 20;

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // http_proxy is meant for the internet.
  arguments.SetMaxReceiveMessageSize(-1);           // A barrier's reply holds every rank's value.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // A connection of its own.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

class GrpcClient final : public CoordinatorClient {
 public:
  GrpcClient(const std::string& address, const Member& self, std::function<RankStatus()> doing)
      : address_(address),
        stub_(v1::Coordinator::NewStub(OpenChannel(address))),
        self_(wire::Encode(self)),
        doing_(std::move(doing)),
        heart_([this] { Beat(); }) {}

  ~GrpcClient() override {
    stop_.Notify();
    {
      const std::lock_guard lock(mutex_);
      if (beat_ != nullptr) beat_->TryCancel();
    }
    heart_.join();
  }

  absl::StatusOr<Group> Join(const absl::Status& reason, absl::Duration timeout) override {
    v1::JoinRequest request;
    LS_TRY_ASSIGN(*request.mutable_progress(), ProgressWithLastRecords());
    *request.mutable_reason() = wire::Encode(reason);
    LS_TRY_ASSIGN(const auto reply, Call(&Stub::Join, request, timeout));
    const Assignment place = {reply.generation(), reply.rank(), reply.size(), reply.must_stop()};
    const std::lock_guard lock(mutex_);
    group_ = {.place = place};
    return Group{place, std::make_shared<Channel>(*this, place, 0),
                 std::make_shared<Channel>(*this, place, 1)};
  }

  void AddRecord(std::string record) override {
    const std::lock_guard lock(mutex_);
    group_.records.push_back(std::move(record));
  }

  bool newcomer_waits() const override {
    const std::lock_guard lock(mutex_);
    return group_.newcomer_waits;
  }

  absl::Status Report(const std::string& message) override {
    v1::ReportRequest request;
    LS_TRY_ASSIGN(*request.mutable_progress(), ProgressWithLastRecords());
    request.set_message(message);
    return Call(&Stub::Report, request, kSetupTimeout).status();
  }

  absl::Status Leave(const absl::Status& outcome) override {
    v1::LeaveRequest request;
    LS_TRY_ASSIGN(*request.mutable_progress(), ProgressWithLastRecords());
    *request.mutable_outcome() = wire::Encode(outcome);
    // A worker that has done its job can afford to wait for a coordinator that was paused.
    return Call(&Stub::Leave, request, outcome.ok() ? kSetupTimeout : kCallTimeout).status();
  }

 private:
  // What belongs to this worker's latest group.
  struct GroupState {
    Assignment place;
    absl::Status health;
    bool newcomer_waits = false;
    std::deque<std::string> records;  // Those that the coordinator may lack.
    int64_t first_record = 0;
  };

  class Channel final : public Rendezvous {
   public:
    Channel(GrpcClient& client, Assignment place, int index)
        : client_(client), place_(place), index_(index) {}

    int rank() const override { return place_.rank; }
    int size() const override { return place_.size; }

    absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                      absl::Duration timeout) override {
      v1::BarrierRequest request;
      *request.mutable_worker() = client_.self_;
      request.set_generation(place_.generation);
      request.set_channel(index_);
      request.set_sequence(++barriers_);
      request.set_name(name);
      request.set_value(value);
      request.set_timeout_seconds(absl::ToDoubleSeconds(timeout));
      NoteBarrier(name);
      const auto reply = client_.Call(&Stub::Barrier, request, timeout + kCallTimeout);
      NoteBarrier("");
      if (reply.ok()) return wire::Decode(*reply);
      // Whatever kept this rank from the barrier, its group cannot go on.
      absl::Status ended = absl::AbortedError(reply.status().message());
      client_.MarkEnded(place_.generation, ended);
      return ended;
    }

    Whereabouts whereabouts() const override { return {}; }
    std::string Sign(std::string_view) const override { return {}; }
    absl::Status health() const override {
      const std::lock_guard lock(client_.mutex_);
      if (client_.group_.place.generation == place_.generation) return client_.group_.health;
      return absl::AbortedError("the group has ended");
    }

   private:
    void NoteBarrier(std::string_view name) {
      const std::lock_guard lock(client_.mutex_);
      if (index_ == 0) client_.barrier_ = name;
    }

    GrpcClient& client_;
    const Assignment place_;
    const int index_;
    int64_t barriers_ = 0;
  };

  template <typename Request, typename Reply>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Reply*);

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(Method<Request, Reply> method, const Request& request,
                             absl::Duration timeout, grpc::ClientContext& context) {
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    context.set_wait_for_ready(true);
    Reply reply;
    const absl::Status status = wire::FromGrpc(((*stub_).*method)(&context, request, &reply));
    if (status.ok()) return reply;
    return absl::IsAborted(status) ? status : At("the coordinator at " + address_, status);
  }

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(Method<Request, Reply> method, const Request& request,
                             absl::Duration timeout) {
    grpc::ClientContext context;
    return Call(method, request, timeout, context);
  }

  void MarkEnded(int64_t generation, const absl::Status& reason) {
    const std::lock_guard lock(mutex_);
    if (generation == group_.place.generation) group_.health.Update(reason);
  }

  // Sets `more` if the records do not all fit.
  v1::Progress Progress(bool with_records, bool& more) const {
    v1::Progress progress;
    *progress.mutable_worker() = self_;
    RankStatus status = doing_ ? doing_() : RankStatus();
    const std::lock_guard lock(mutex_);
    if (!barrier_.empty()) status.waits_in = "barrier '" + barrier_ + "'";
    *progress.mutable_doing() = wire::Encode(status);
    progress.set_generation(group_.place.generation);
    progress.set_first_record(group_.first_record);
    size_t bytes = 0;
    // Rank 0 sends its records as they come; the others hold theirs until they are known to be in.
    for (const std::string& record : group_.records) {
      if ((!with_records && group_.place.rank != 0) || bytes > kMaxRecordBytesPerCall) break;
      progress.add_records(record);
      bytes += record.size();
    }
    more = progress.records_size() < std::ssize(group_.records);
    return progress;
  }

  // Delivers records until the rest fit in one message, and gives that.
  absl::StatusOr<v1::Progress> ProgressWithLastRecords() {
    while (true) {
      bool more = false;
      v1::Progress progress = Progress(/*with_records=*/true, more);
      if (!more) return progress;
      LS_TRY_ASSIGN(const auto reply, Call(&Stub::Heartbeat, progress, kSetupTimeout));
      if (reply.records_kept() <= progress.first_record())
        return progress;  // A later group's turn.
      Hear(progress.generation(), reply);
    }
  }

  void Hear(int64_t generation, const v1::HeartbeatReply& reply) {
    const std::lock_guard lock(mutex_);
    if (generation != group_.place.generation) return;
    if (!reply.ended().empty()) group_.health.Update(absl::AbortedError(reply.ended()));
    group_.newcomer_waits = reply.newcomer_waits();
    for (; group_.first_record < reply.records_kept() && !group_.records.empty();
         ++group_.first_record) {
      group_.records.pop_front();
    }
  }

  void SetBeat(grpc::ClientContext* context) {
    const std::lock_guard lock(mutex_);
    beat_ = context;
  }

  // An unreachable coordinator is no reason to stop training.
  void Beat() {
    absl::Duration period = absl::Milliseconds(100);
    do {
      bool more = false;
      const v1::Progress progress = Progress(/*with_records=*/false, more);
      grpc::ClientContext context;
      SetBeat(&context);
      if (stop_.HasBeenNotified()) context.TryCancel();
      const auto reply = Call(&Stub::Heartbeat, progress, kCallTimeout, context);
      SetBeat(nullptr);
      if (reply.ok()) {
        period = absl::Seconds(reply->heartbeat_seconds());
        Hear(progress.generation(), *reply);
      } else if (absl::IsNotFound(reply.status())) {
        MarkEnded(progress.generation(), absl::AbortedError(reply.status().message()));
      }
    } while (!stop_.WaitForNotificationWithTimeout(period));
  }

  const std::string address_;
  const std::unique_ptr<Stub> stub_;
  const v1::Worker self_;
  const std::function<RankStatus()> doing_;

  mutable std::mutex mutex_;
  GroupState group_;
  std::string barrier_;                  // That the first channel is in.
  grpc::ClientContext* beat_ = nullptr;  // The heartbeat that is under way.

  absl::Notification stop_;
  std::thread heart_;
};

}  // namespace

std::unique_ptr<CoordinatorClient> CoordinatorClient::Connect(const std::string& address,
                                                              const Member& self,
                                                              std::function<RankStatus()> doing) {
  return std::make_unique<GrpcClient>(address, self, std::move(doing));
}

absl::StatusOr<std::vector<RankReport>> QueryStatus(const std::string& address,
                                                    absl::Duration timeout) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  v1::StatusReply reply;
  LS_TRY(At("no answer from a coordinator at " + address,
            wire::FromGrpc(
                v1::Coordinator::NewStub(OpenChannel(address))->Status(&context, {}, &reply))));
  std::vector<RankReport> ranks;
  for (const auto& rank : reply.ranks()) {
    ranks.push_back({wire::Decode(rank.worker()), wire::Decode(rank.doing()),
                     absl::Seconds(rank.silent_seconds())});
  }
  return ranks;
}

}  // namespace lockstep
