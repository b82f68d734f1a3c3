#include "backends/host/shared_barrier.h"

#include <immintrin.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <cstddef>

namespace lockstep::host {
namespace {

constexpr int kSpins = 200;

// Each flag has its own cache line, and only its rank writes it.
struct Flags {
  alignas(64) std::atomic<uint32_t> arrivals;
  alignas(64) std::atomic<bool> sleeping;
};

const Flags& FlagsOf(const SharedSegment& segment, int rank) {
  return *reinterpret_cast<const Flags*>(segment.of(rank));
}

void SleepWhileEqual(const std::atomic<uint32_t>& word, uint32_t value) {
  const timespec timeout = absl::ToTimespec(absl::Milliseconds(Mesh::kHealthPollMilliseconds));
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout);
}

void WakeSleepers(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

}  // namespace

absl::StatusOr<SharedBarrier> SharedBarrier::Create(Mesh& mesh) {
  SharedBarrier barrier;
  barrier.mesh_ = &mesh;
  LS_TRY_ASSIGN(barrier.segment_, SharedSegment::Create(mesh, sizeof(Flags)));
  return barrier;
}

absl::Status SharedBarrier::Sync() {
  return SyncBy(segment_, offsetof(Flags, arrivals), ++arrivals_);
}

absl::Status SharedBarrier::SyncBy(const SharedSegment& segment, size_t offset, uint32_t raised) {
  LS_TRY(mesh_->status());
  const auto counter_of = [&](int rank) -> std::atomic<uint32_t>& {
    return *reinterpret_cast<std::atomic<uint32_t>*>(segment.of(rank) + offset);
  };
  // The store is sequentially consistent, so a peer that is about to sleep either sees it, or has
  // its `sleeping` flag seen below.
  counter_of(mesh_->rank()) = raised;
  for (int peer = 0; peer < mesh_->size(); ++peer) {
    if (!FlagsOf(segment_, peer).sleeping) continue;
    WakeSleepers(counter_of(mesh_->rank()));
    break;
  }
  for (int peer = 0; peer < mesh_->size(); ++peer) {
    if (peer != mesh_->rank()) LS_TRY(AwaitPeer(peer, counter_of(peer), raised - 1));
  }
  return absl::OkStatus();
}

// Waits until the peer's counter leaves `behind`. It is at most one behind or ahead of this rank's.
absl::Status SharedBarrier::AwaitPeer(int peer, const std::atomic<uint32_t>& theirs,
                                      uint32_t behind) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (theirs != behind) return absl::OkStatus();
    _mm_pause();
  }
  const auto until = std::chrono::steady_clock::now() + Mesh::kYieldingTime;
  while (std::chrono::steady_clock::now() < until) {
    if (theirs != behind) return absl::OkStatus();
    sched_yield();
  }
  std::atomic<bool>& sleeping = segment_.own().as<Flags>()->sleeping;
  sleeping = true;
  absl::Status trouble;
  while (theirs == behind && trouble.ok()) {
    SleepWhileEqual(theirs, behind);
    if (theirs == behind) trouble = mesh_->Probe(peer);
  }
  sleeping = false;
  // The peer may have arrived, finished and exited between two checks, so its counter decides.
  return theirs != behind ? absl::OkStatus() : mesh_->Fail(trouble);
}

}  // namespace lockstep::host
