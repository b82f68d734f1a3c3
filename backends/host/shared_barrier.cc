#include "backends/host/shared_barrier.h"

#include <immintrin.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

namespace lockstep::host {
namespace {

constexpr int kSpins = 200;

// Each on a cache line of its own, and written only by its rank.
struct Flags {
  alignas(64) std::atomic<uint32_t> round;
  alignas(64) std::atomic<bool> sleeping;
};

const Flags& FlagsOf(const SharedSegment& segment, int rank) {
  return *reinterpret_cast<const Flags*>(segment.of(rank));
}

void SleepWhileEqual(const std::atomic<uint32_t>& word, uint32_t value) {
  const timespec timeout = absl::ToTimespec(absl::Milliseconds(Mesh::kPatienceMilliseconds));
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
  LS_TRY(mesh_->status());
  Flags& own = *segment_.own().as<Flags>();
  // Sequentially consistent, so a peer that is falling asleep either sees this or is seen below.
  own.round = ++round_;
  for (int peer = 0; peer < mesh_->size(); ++peer) {
    if (!FlagsOf(segment_, peer).sleeping) continue;
    WakeSleepers(own.round);
    break;
  }
  for (int peer = 0; peer < mesh_->size(); ++peer) LS_TRY(AwaitPeer(peer));
  return absl::OkStatus();
}

absl::Status SharedBarrier::AwaitPeer(int peer) {
  // A peer is one round behind, level, or one ahead.
  const std::atomic<uint32_t>& theirs = FlagsOf(segment_, peer).round;
  const uint32_t behind = round_ - 1;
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
  // A peer may arrive, finish and exit between two looks.
  return theirs != behind ? absl::OkStatus() : mesh_->Fail(trouble);
}

}  // namespace lockstep::host
