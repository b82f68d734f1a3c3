// Collective operations among the ranks of one group.

#ifndef LOCKSTEP_CORE_COLLECTIVE_COMMUNICATOR_H_
#define LOCKSTEP_CORE_COLLECTIVE_COMMUNICATOR_H_

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string_view>

#include "core/collective/link_tap.h"
#include "core/collective/rendezvous.h"
#include "core/collective/signature.h"
#include "core/device/device.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

// All ranks make the same calls in the same order, one thread at a time; only Abort may come from
// another thread. Buffers are the device's memory and must be idle (Region::AwaitIdle).
//
// OK means that the data has arrived and that no peer will touch the buffers again. After an error
// their contents are undefined, a peer may still write to memory from Allocate, and every later
// call fails too:
//   UNAVAILABLE          a peer died, failed or was aborted
//   FAILED_PRECONDITION  the ranks' calls differ
//   DATA_LOSS            a bad_link fault: bytes did not match their checksum
//   Abort's reason       this rank was aborted
//   Rendezvous::health   the group failed while this rank waited, as when a peer froze
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Returns false if this communicator has no direct path from `peer`, so that data takes a detour.
  virtual bool HasPathFrom(int /*peer*/) const { return true; }

  // Returns an error if a peer is known to have died, failed or left. It never blocks, so code that
  // waits outside this communicator can poll it.
  virtual absl::Status ProbePeers() const { return absl::OkStatus(); }

  // Allocates zeroed memory that collectives can move without a copy. This is a collective call
  // too. The memory may stay allocated until the communicator is destroyed.
  virtual absl::StatusOr<Buffer> Allocate(size_t bytes) = 0;

  // Sums in place, leaving the same bits on every rank. Takes float32, float64, int32 and int64.
  virtual absl::Status AllReduce(void* data, int64_t count, DType dtype) = 0;

  // Like AllReduce, for a few numbers in host memory. A communicator of device memory must override
  // it.
  virtual absl::Status AllReduceHost(void* data, int64_t count, DType dtype) {
    return AllReduce(data, count, dtype);
  }

  virtual absl::Status Broadcast(void* data, size_t bytes, int root) = 0;

  // `target` gets every rank's `bytes`, in rank order. `source` may be this rank's part of it.
  virtual absl::Status AllGather(const void* source, void* target, size_t bytes) = 0;

  // `source` holds send_bytes[r] for each rank r, back to back, and `target` gets
  // receive_bytes[r] from each, likewise. They must not overlap.
  virtual absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes,
                                void* target, std::span<const size_t> receive_bytes) = 0;

  // Sums in place like AllReduce, but each rank gets only its own slice and those whose twin it is.
  // A slice has the same bits on both. The rest of `data` is left with sums over any of the ranks.
  // `slices` has one for each rank, and they do not overlap. By default this is an all-reduce.
  virtual absl::Status ReduceScatter(void* data, int64_t count, DType dtype,
                                     std::span<const TwinnedSlice> /*slices*/) {
    return AllReduce(data, count, dtype);
  }

  // Copies the bytes slices[r] of rank r's `data` to the same place on every rank. The slices do
  // not overlap. By default each is broadcast.
  virtual absl::Status AllGatherSlices(void* data, std::span<const Range> slices) {
    for (int r = 0; r < size(); ++r) {
      if (slices[r].size() > 0)
        LS_TRY(Broadcast(static_cast<char*>(data) + slices[r].begin, slices[r].size(), r));
    }
    return absl::OkStatus();
  }

  // Ends the current call and all later ones with `reason`, and makes the peers' calls fail.
  virtual void Abort(const absl::Status& reason) = 0;
};

// Maps each rank whose data arrived wrong to a description, such as "arrived as zeros".
using BadArrivals = std::map<int, std::string>;

// The registry's entry for a communicator.
struct CommunicatorDef {
  static constexpr std::string_view kKind = "communicator";

  int priority = 0;  // `auto` tries the highest first.
  // Connects the ranks, as a collective call. The arguments must outlive the result, and the tap
  // may be null. It returns UNIMPLEMENTED if these devices have no such path, which is not a fault.
  using Connect =
      std::function<absl::StatusOr<std::unique_ptr<Communicator>>(Rendezvous&, Device&, LinkTap*)>;
  Connect connect;
  std::string device_kind;  // The kind of device whose memory it moves. Empty means host memory.
  std::string library;      // The library's name and version, for `doctor`.

  // True if the library keeps its settings for the life of a process, or may hang or crash one.
  // Such a communicator is first tried in short-lived processes, and a worker uses only one of
  // them.
  bool needs_own_process = false;
  std::map<std::string, std::string> environment;  // Variables to set when such a process starts.
  // Tests the hardware paths that the communicator may use. It is a collective call, made in those
  // short-lived processes. It may be null.
  std::function<absl::StatusOr<BadArrivals>(Rendezvous&, Device&)> check_paths;

  // Alternatives to `connect`, which cluster.algorithm selects by name.
  std::map<std::string, Connect> algorithms;
  // False if the library ends every process when one dies, so that no rank can be replaced.
  bool outlives_peers = true;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_COMMUNICATOR_H_
