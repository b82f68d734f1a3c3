#include "backends/cpu/kernels.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>

namespace lockstep::cpu {
namespace {

constexpr int64_t kMinElementsPerThread = 8192;

// A thread that does one part of each kernel, if it gets to it in time.
class alignas(64) Helper {
 public:
  using Body = absl::FunctionRef<void(int part)>;

  explicit Helper(int part) : thread_([this, part] { Serve(part); }) {}
  ~Helper() { Enter(State::kDismissed); }

  void Offer(const Body& body) {
    body_ = &body;
    Enter(State::kOffered);
  }
  // Returns false if the helper has taken the offer.
  bool Withdraw() { return EndOffer(State::kIdle); }
  void AwaitIdle() const { AwaitOtherThan(State::kBusy); }

 private:
  enum class State { kIdle, kOffered, kBusy, kDismissed };

  void Enter(State state) {
    state_ = state;
    state_.notify_all();
  }

  bool EndOffer(State next) {
    State offered = State::kOffered;
    return state_.compare_exchange_strong(offered, next);
  }

  // Spins for as long as a kernel lasts, and yields for the time between two tokens. Then it
  // sleeps.
  State AwaitOtherThan(State old) const {
    constexpr int kSpins = 1000;
    constexpr int kYields = 1000;
    for (int i = 0; i < kSpins && state_ == old; ++i) __builtin_ia32_pause();
    for (int i = 0; i < kYields && state_ == old; ++i) std::this_thread::yield();
    state_.wait(old);
    return state_;
  }

  void Serve(int part) {
    while (AwaitOtherThan(State::kIdle) != State::kDismissed) {
      if (!EndOffer(State::kBusy)) continue;
      (*body_)(part);
      Enter(State::kIdle);
    }
  }

  std::atomic<State> state_ = State::kIdle;
  const Body* body_ = nullptr;
  std::jthread thread_;  // Last, since it uses the others from its start to its end.
};

// Calls `body` once for each part. An OpenMP team waits for all of its threads, so it stalls for a
// time slice whenever the host has set one aside. That is ruinous for kernels that last
// microseconds. Here the caller does any part that its helper has not begun.
void RunWithHelpers(int parts, Helper::Body body) {
  thread_local std::deque<Helper> helpers;  // Helper i does part i + 1.
  for (auto count = static_cast<int>(helpers.size()); count < parts - 1; ++count)
    helpers.emplace_back(count + 1);
  for (int part = 1; part < parts; ++part) helpers[part - 1].Offer(body);
  body(0);
  for (int part = 1; part < parts; ++part) {
    if (helpers[part - 1].Withdraw()) body(part);
  }
  for (int part = 1; part < parts; ++part) helpers[part - 1].AwaitIdle();
}

class RangeKernel : public Kernel {
 public:
  RangeKernel(const KernelSetup& setup, Work work,
              std::function<void(const KernelArgs&, Range)> body,
              std::function<void(const KernelArgs&)> finish)
      : threads_(setup.device.info().threads),
        parts_(static_cast<int>(TeamSize(setup, work))),
        is_brief_(setup.attrs.Has("is_brief")),
        work_(work),
        body_(std::move(body)),
        finish_(std::move(finish)) {}

  size_t scratch_bytes() const override { return work_.scratch_bytes; }

  absl::Status Run(const KernelArgs& args) override {
    if (parts_ <= 1) {
      body_(args, {0, work_.items});
    } else if (is_brief_) {
      RunWithHelpers(parts_, [&](int part) { body_(args, EvenShare(work_.items, parts_, part)); });
    } else {
      // Always ask for all threads, because OpenMP ends and restarts threads when a team changes
      // size.
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
      for (int part = 0; part < parts_; ++part) body_(args, EvenShare(work_.items, parts_, part));
    }
    if (finish_) finish_(args);
    return absl::OkStatus();
  }

 private:
  [[maybe_unused]] int threads_;  // Only the OpenMP pragma reads this.
  int parts_;
  bool is_brief_;  // True for a generator's kernels.
  Work work_;
  std::function<void(const KernelArgs&, Range)> body_;
  std::function<void(const KernelArgs&)> finish_;
};

}  // namespace

void AddKernel(Registry& registry, std::string_view op,
               std::function<KernelOrError(const KernelSetup&)> prepare, KernelTypes dtypes) {
  registry.Add(KernelName(op, kDeviceKind),
               KernelDef{std::move(prepare), /*repeats_bits=*/true, dtypes});
}

std::unique_ptr<Kernel> ParallelKernel(const KernelSetup& setup, Work work,
                                       std::function<void(const KernelArgs&, Range)> body,
                                       std::function<void(const KernelArgs&)> finish) {
  return std::make_unique<RangeKernel>(setup, work, std::move(body), std::move(finish));
}

int64_t TeamSize(const KernelSetup& setup, Work work) {
  const int64_t worth =
      std::min(work.items, work.items * work.elements_per_item / kMinElementsPerThread);
  return std::clamp<int64_t>(worth, 1, setup.device.info().threads);
}

std::unique_ptr<Kernel> TeamKernel(const KernelSetup& setup, Teamwork work) {
  const int64_t team = work.team;
  const size_t bytes = AlignUp(work.scratch_floats * sizeof(float));
  const auto scratch_of = [=](const KernelArgs& args, int64_t index) {
    return reinterpret_cast<float*>(static_cast<char*>(args.scratch) + index * bytes);
  };
  const std::shared_ptr<Kernel> sum = ParallelKernel(
      setup, {work.summed.size(), team - 1},
      [=, first = work.summed.begin](const KernelArgs& args, Range own) {
        float* const sums = scratch_of(args, 0) + first + own.begin;
        for (int64_t other = 1; other < team; ++other) {
          std::transform(sums, sums + own.size(), scratch_of(args, other) + first + own.begin, sums,
                         std::plus<>());
        }
      });
  return ParallelKernel(
      setup, {team, kMinElementsPerThread, team * bytes},
      [=, body = std::move(work.body)](const KernelArgs& args, Range own) {
        body(args, {own.begin, team, scratch_of(args, own.begin)});
      },
      [=, finish = std::move(work.finish)](const KernelArgs& args) {
        if (!finish) return;
        CHECK_OK(sum->Run(args));
        finish(args, scratch_of(args, 0));
      });
}

}  // namespace lockstep::cpu
