#include "core/cluster/rpc/machine_link.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/cluster/rpc/caller.h"
#include "core/cluster/rpc/wire.h"

namespace lockstep {
namespace {

constexpr absl::Duration kLastPollTimeout = absl::Seconds(1);

class GrpcLink final : public MachineLink {
 public:
  GrpcLink(const std::string& address, const Access& access, uint64_t nonce,
           const JoinRequest& join_request, std::function<void()> on_change)
      : caller_(address, access), on_change_(std::move(on_change)), poller_(nonce, join_request) {
    thread_ = std::thread([this] { PollUntilEnd(); });
  }

  ~GrpcLink() override {
    std::unique_lock lock(mutex_);
    poller_.Leave();
    lock.unlock();
    Refresh(kLastPollTimeout);
    lock.lock();
    is_closing_ = true;
    lock.unlock();
    changed_.notify_all();
    caller_.Cancel();
    thread_.join();
  }

  View Look() override {
    const std::lock_guard lock(mutex_);
    return poller_.Look();
  }

  int AskFor(const Round& round) override {
    const std::lock_guard lock(mutex_);
    const int number = poller_.AskFor(round);
    WakeIfUrgent();
    return number;
  }

  void TellOfWorkers(const std::vector<Member>& running, const std::vector<Member>& suspended,
                     const std::vector<WorkerExit>& exits) override {
    const std::lock_guard lock(mutex_);
    poller_.TellOfWorkers(running, suspended, exits);
    WakeIfUrgent();
  }

  void TellOfStop(const std::string& signal) override {
    const std::lock_guard lock(mutex_);
    poller_.TellOfStop(signal);
    WakeIfUrgent();
  }

  void Refresh(absl::Duration timeout) override {
    std::unique_lock lock(mutex_);
    const int64_t next = calls_begun_ + 1;
    poller_.MakeUrgent();
    WakeIfUrgent();
    changed_.wait_for(lock, absl::ToChronoMicroseconds(timeout),
                      [&] { return calls_done_ >= next || poller_.has_ended(); });
  }

 private:
  void WakeIfUrgent() {
    if (poller_.is_urgent()) changed_.notify_all();
  }

  absl::StatusOr<PollReply> Call(const PollRequest& request) {
    LS_TRY_ASSIGN(const v1::PollReply reply,
                  caller_.Try(&Caller::Stub::Poll, wire::Encode(request), kCallTimeout));
    return wire::Decode(reply);
  }

  void PollUntilEnd() {
    std::unique_lock lock(mutex_);
    while (!is_closing_ && !poller_.has_ended()) {
      const PollRequest request = poller_.NextRequest();
      ++calls_begun_;
      lock.unlock();
      const absl::StatusOr<PollReply> reply = Call(request);
      lock.lock();
      if (poller_.HandleReply(request, reply)) on_change_();
      ++calls_done_;
      changed_.notify_all();
      changed_.wait_for(lock, absl::ToChronoMicroseconds(poller_.period()),
                        [&] { return poller_.is_urgent() || is_closing_ || poller_.has_ended(); });
    }
  }

  Caller caller_;
  const std::function<void()> on_change_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Poller poller_;
  int64_t calls_begun_ = 0;
  int64_t calls_done_ = 0;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<MachineLink> MachineLink::Connect(const std::string& address, const Access& access,
                                                  uint64_t nonce, const JoinRequest& join_request,
                                                  std::function<void()> on_change) {
  return std::make_unique<GrpcLink>(address, access, nonce, join_request, std::move(on_change));
}

}  // namespace lockstep
