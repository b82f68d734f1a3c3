#include "backends/host/shared_segment.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "core/base/text.h"

namespace lockstep::host {

namespace {

// Most systems do not give huge pages to shared memory by default. Since Linux 6.1, MADV_COLLAPSE
// asks for them anyway. A failure only costs speed.
void AskForHugePages(const Mapping& mapping) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE
  madvise(mapping.data(), mapping.bytes().size(), kCollapse);
}

}  // namespace

absl::StatusOr<SharedSegment> SharedSegment::Create(Mesh& mesh, size_t bytes) {
  LS_TRY_ASSIGN(const Fd file, CreateMemoryFile("lockstep-segment"));
  while (bytes > 0 && fallocate(file.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
    if (errno == EINTR) continue;
    return SystemError("cannot reserve ", FormatBytes(bytes),
                       " of shared memory (cluster.communicator: tcp needs none)");
  }
  SharedSegment segment;
  segment.pieces_.resize(mesh.size());
  std::shared_ptr<Mapping>& own = segment.pieces_[mesh.rank()];
  LS_TRY_ASSIGN(own, Mapping::Create(file, Mapping::Access::kReadWrite));
  AskForHugePages(*own);
  segment.own_ = Buffer(std::shared_ptr<char>(own, own->data()), bytes);

  // Exchanging with one peer at a time keeps few descriptors in flight.
  for (int distance = 1; distance < mesh.size(); ++distance) {
    const int from = (mesh.rank() + mesh.size() - distance) % mesh.size();
    LS_TRY(mesh.SendDescriptor((mesh.rank() + distance) % mesh.size(), file));
    LS_TRY_ASSIGN(const Fd theirs, mesh.ReceiveDescriptor(from));
    LS_TRY_ASSIGN(segment.pieces_[from], Mapping::Create(theirs, Mapping::Access::kReadWrite));
    CHECK_EQ(segment.pieces_[from]->bytes().size(), bytes);
    AskForHugePages(*segment.pieces_[from]);
  }
  return segment;
}

}  // namespace lockstep::host
