#include "lockstep/thread_group.h"

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/base/pausable_timer.h"
#include "core/cluster/barrier.h"

namespace lockstep {
namespace {

// The state that the ranks' threads share.
class ThreadGroupState {
 public:
  explicit ThreadGroupState(int ranks)
      : ranks_(ranks), channels_{BarrierSequence(ranks), BarrierSequence(ranks)} {}

  int ranks() const { return ranks_; }

  absl::StatusOr<std::vector<std::string>> Exchange(int channel, int rank, const Arrival& arrival) {
    BarrierSequence& barriers = channels_[channel];
    std::unique_lock lock(mutex_);
    LS_TRY(health_);
    auto trouble = barriers.Arrive(rank, arrival, clock_.Elapsed());
    changed_.notify_all();
    while (barriers.Values(arrival.sequence) == nullptr) {
      if (!trouble) trouble = barriers.CheckDeadline(clock_.Elapsed());
      if (trouble) End(trouble->what.message());
      if (gone_) End(absl::StrCat("rank ", *gone_, " left before barrier '", arrival.name, "'"));
      LS_TRY(health_);
      changed_.wait_for(lock, absl::ToChronoNanoseconds(kLongestPollGap / 2));
    }
    return *barriers.Values(arrival.sequence);
  }

  void Leave(int rank, const absl::Status& result) {
    const std::lock_guard lock(mutex_);
    if (!gone_) gone_ = rank;
    changed_.notify_all();
    if (result.ok()) return;
    const absl::Status error = At(absl::StrCat("rank ", rank), result);
    End(error.message());
    // A peer can notice a rank's closed sockets before that rank arrives here with the cause, so
    // the cause replaces an error that only says that the group was lost.
    if (outcome_.ok() || (IsLossOfGroup(outcome_) && !IsLossOfGroup(error))) outcome_ = error;
  }

  absl::Status health() const {
    const std::lock_guard lock(mutex_);
    return health_;
  }

  // Call this only after every rank has left.
  const absl::Status& outcome() const { return outcome_; }

 private:
  void End(std::string_view reason) {
    health_.Update(absl::AbortedError(reason));
    changed_.notify_all();
  }

  const int ranks_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  PausableTimer clock_;  // The ranks that wait in a barrier keep it running.
  std::array<BarrierSequence, 2>
      channels_;             // For the ranks' own threads, and for background threads.
  std::optional<int> gone_;  // The first rank that left.
  absl::Status health_;
  absl::Status outcome_;
};

class ThreadRendezvous final : public Rendezvous {
 public:
  ThreadRendezvous(ThreadGroupState& state, int rank, int channel = 0)
      : state_(state), rank_(rank), channel_(channel) {}

  std::shared_ptr<Rendezvous> Background() const {
    return std::make_shared<ThreadRendezvous>(state_, rank_, 1);
  }

  int rank() const override { return rank_; }
  int size() const override { return state_.ranks(); }
  absl::Status health() const override { return state_.health(); }
  NetworkLocation location() const override { return {.machine = "this process"}; }

  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration timeout) override {
    return state_.Exchange(channel_, rank_,
                           {.sequence = ++barriers_,
                            .name = std::string(name),
                            .value = std::string(value),
                            .timeout = timeout});
  }

 private:
  ThreadGroupState& state_;
  const int rank_;
  const int channel_;
  int64_t barriers_ = 0;
};

absl::Status Catching(const std::function<absl::Status()>& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    return absl::UnknownError(error.what());
  }
}

}  // namespace

std::shared_ptr<Rendezvous> BackgroundChannelOf(Rendezvous& group) {
  const auto* thread = dynamic_cast<const ThreadRendezvous*>(&group);
  CHECK(thread != nullptr) << "the ranks of this group are not threads";
  return thread->Background();
}

absl::Status RunThreadGroup(int ranks, const std::function<absl::Status(Rendezvous&)>& body) {
  if (ranks < 1) return Invalid("a group needs at least 1 rank, not ", ranks);
  ThreadGroupState state(ranks);
  const auto run = [&](int rank) {
    ThreadRendezvous rendezvous(state, rank);
    state.Leave(rank, Catching([&] { return body(rendezvous); }));
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    try {
      threads.emplace_back(run, rank);
    } catch (const std::system_error& error) {
      state.Leave(rank, absl::ResourceExhaustedError(absl::StrCat(
                            "cannot start its thread: ", error.what(), "; use fewer ranks")));
      break;
    }
  }
  for (std::thread& thread : threads) thread.join();
  return state.outcome();
}

}  // namespace lockstep
