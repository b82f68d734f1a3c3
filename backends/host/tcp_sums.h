#ifndef LOCKSTEP_BACKENDS_HOST_TCP_SUMS_H_
#define LOCKSTEP_BACKENDS_HOST_TCP_SUMS_H_

#include <span>
#include <vector>

#include "backends/host/mesh.h"
#include "core/base/arithmetic.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep::host {

// The values that an all-reduce sums in place.
struct Summands {
  char* data;
  int64_t count;
  DType dtype;

  size_t bytes() const { return count * SizeOf(dtype); }
  Summands Part(Range elements) const {
    return {data + elements.begin * SizeOf(dtype), elements.size(), dtype};
  }
  Summands Share(int64_t parts, int64_t index) const {
    return Part(EvenShare(count, parts, index));
  }
};

// Algorithms that sum over a mesh's sockets. `ranks` must be ascending, and all of them must make
// the call.
class TcpSums {
 public:
  explicit TcpSums(Mesh& mesh) : mesh_(mesh) {}

  // Each rank collects and sums one share, then sends it to all. That moves as many bytes as a ring
  // does, in two hops, and adds in rank order.
  absl::Status Directly(std::span<const int> ranks, const Summands& values);

  // The first half of that, for shares that are given. Each sum then goes only to its twin. `ranks`
  // must be the whole mesh.
  absl::Status Scattered(std::span<const int> ranks, const Summands& values,
                         std::span<const TwinnedSlice> slices);

  // Each share travels the ring twice, first to be summed and then to be copied. It travels in
  // segments, so a rank passes one segment on while the next arrives.
  absl::Status InRing(std::span<const int> ranks, const Summands& values);

  // These are the two halves of one_device. AtFirst sums on the first rank, and FromFirst sends the
  // sum to the others.
  absl::Status AtFirst(std::span<const int> ranks, const Summands& values);
  absl::Status FromFirst(std::span<const int> ranks, const Summands& values);

 private:
  template <typename Work>
  absl::Status InChunks(const Summands& values, size_t chunk_bytes, Work work);
  absl::Status CollectAndSum(std::span<const int> ranks, const Summands& own);
  absl::Status CirculateBlock(std::span<const int> ranks, const Summands& block);
  char* Inbox(size_t bytes);

  Mesh& mesh_;
  std::vector<char> inbox_;
  std::vector<const char*> sources_;
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_TCP_SUMS_H_
