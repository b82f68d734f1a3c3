#ifndef LOCKSTEP_BACKENDS_HOST_SHARED_BARRIER_H_
#define LOCKSTEP_BACKENDS_HOST_SHARED_BARRIER_H_

#include <atomic>
#include <cstdint>

#include "backends/host/shared_segment.h"

namespace lockstep::host {

// A barrier in shared memory. A waiting rank spins briefly, then yields its core, then sleeps.
class SharedBarrier {
 public:
  // This is a collective call.
  static absl::StatusOr<SharedBarrier> Create(Mesh& mesh);

  SharedBarrier() = default;

  // Whatever a rank wrote before its Sync is visible to every rank once Sync returns. An error
  // fails the mesh.
  absl::Status Sync();

  // Like Sync, but uses the caller's own counter at `offset` in each rank's piece of `segment`.
  // `raised` must be one more than the counter's value. Data in the counter's cache line then
  // reaches the peers together with it.
  absl::Status SyncBy(const SharedSegment& segment, size_t offset, uint32_t raised);

 private:
  absl::Status AwaitPeer(int peer, const std::atomic<uint32_t>& theirs, uint32_t behind);

  Mesh* mesh_ = nullptr;
  SharedSegment segment_;
  uint32_t arrivals_ = 0;
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_SHARED_BARRIER_H_
