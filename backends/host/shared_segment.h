#ifndef LOCKSTEP_BACKENDS_HOST_SHARED_SEGMENT_H_
#define LOCKSTEP_BACKENDS_HOST_SHARED_SEGMENT_H_

#include <memory>
#include <vector>

#include "backends/host/mesh.h"
#include "core/device/buffer.h"

namespace lockstep::host {

// Equal pieces of shared memory, one per rank. Every rank can read and write all of them.
// They are memfds, so they do not count against /dev/shm and vanish with their last user.
class SharedSegment {
 public:
  // This is a collective call, and the mesh must use Unix sockets. The memory is zeroed, and
  // reserved so that touching it cannot raise SIGBUS.
  static absl::StatusOr<SharedSegment> Create(Mesh& mesh, size_t bytes);

  SharedSegment() = default;

  const Buffer& own() const { return own_; }
  char* of(int rank) const { return pieces_[rank]->data(); }

 private:
  std::vector<std::shared_ptr<Mapping>> pieces_;
  Buffer own_;
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_SHARED_SEGMENT_H_
