#include "backends/host/tcp_communicator.h"

#include <algorithm>
#include <cstring>

#include "backends/host/dialer.h"
#include "backends/host/tcp_sums.h"
#include "core/collective/signature.h"

namespace lockstep::host {
namespace {

// Up to this many bytes over all ranks, a sum is limited by latency rather than by bandwidth.
constexpr size_t kSmallSumBytes = 128 << 10;

class TcpCommunicator : public Communicator {
 public:
  TcpCommunicator(Rendezvous& rendezvous, const Topology& topology, std::vector<PeerSocket> sockets,
                  Algorithm algorithm, std::unique_ptr<Communicator> local, LinkTap* tap)
      : topology_(topology),
        algorithm_(algorithm),
        mesh_(rendezvous, topology.all, std::move(sockets), tap),
        sums_(mesh_),
        local_(std::move(local)),
        peers_(topology.all) {
    std::erase(peers_, rank());
  }

  int rank() const final { return mesh_.rank(); }
  int size() const final { return mesh_.size(); }
  absl::Status ProbePeers() const override { return mesh_.ProbeAll(); }

  void Abort(const absl::Status& reason) final {
    mesh_.Fail(reason).IgnoreError();
    if (local_) local_->Abort(reason);
  }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    LS_TRY(Announce(Signature::Allocate(bytes)));
    LS_TRY(Finish());
    absl::StatusOr<Buffer> buffer = local_ ? local_->Allocate(bytes) : AllocatePages(bytes);
    LS_TRY(Finish(buffer.status()));
    return buffer;
  }

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    LS_TRY(Announce(Signature::AllReduce(count, dtype)));
    return Finish(SumForAll({static_cast<char*>(data), count, dtype}));
  }

  absl::Status ReduceScatter(void* data, int64_t count, DType dtype,
                             std::span<const TwinnedSlice> slices) override {
    CHECK_EQ(std::ssize(slices), size());
    LS_TRY(Announce(Signature::ReduceScatter(count, dtype, slices)));
    const Summands values = {static_cast<char*>(data), count, dtype};
    const bool scatters = algorithm_ == Algorithm::kAuto && !SharesNetworkLinks();
    return Finish(scatters ? sums_.Scattered(topology_.all, values, slices) : SumForAll(values));
  }

  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    LS_TRY(Announce(Signature::Broadcast(bytes, root)));
    if (size() > 2 && bytes > kSmallSumBytes)
      return Finish(
          Spread({static_cast<char*>(data), static_cast<int64_t>(bytes), DType::kU8}, root));
    for (const int peer : peers_) {
      if (root == rank()) mesh_.Send(peer, data, bytes);
      if (root == peer) mesh_.Receive(peer, data, bytes);
    }
    return Finish();
  }

  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    LS_TRY(Announce(Signature::AllGather(bytes)));
    char* parts = static_cast<char*>(target);
    if (bytes > 0) std::memmove(parts + rank() * bytes, source, bytes);
    for (const int peer : peers_) {
      mesh_.Send(peer, source, bytes);
      mesh_.Receive(peer, parts + peer * bytes, bytes);
    }
    return Finish();
  }

  // Where ranks share a machine's link, only its first rank receives from other machines.
  absl::Status AllGatherSlices(void* data, std::span<const Range> slices) override {
    CHECK_EQ(std::ssize(slices), size());
    LS_TRY(Announce(Signature::AllGatherSlices(slices)));
    char* const values = static_cast<char*>(data);
    const auto receives = [&](int r) {
      return !SharesNetworkLinks() || std::ranges::binary_search(topology_.leaders, r);
    };
    for (const int peer : peers_) {
      if (receives(peer)) mesh_.Send(peer, values + slices[rank()].begin, slices[rank()].size());
      if (receives(rank())) mesh_.Receive(peer, values + slices[peer].begin, slices[peer].size());
    }
    LS_TRY(Finish());
    if (!SharesNetworkLinks()) return absl::OkStatus();
    for (const Range& slice : slices) {
      if (slice.size() > 0)
        LS_TRY(Finish(ShareLocally({values + slice.begin, slice.size(), DType::kU8})));
    }
    return absl::OkStatus();
  }

  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    CHECK(std::ssize(send_bytes) == size() && std::ssize(receive_bytes) == size());
    const absl::Status own = CheckSameCall(rank(), Signature::AllToAll(receive_bytes[rank()]),
                                           rank(), Signature::AllToAll(send_bytes[rank()]));
    if (!mesh_.Fail(own).ok()) return Finish();
    const char* out = static_cast<const char*>(source);
    char* in = static_cast<char*>(target);
    for (int r = 0; r < size(); out += send_bytes[r], in += receive_bytes[r], ++r) {
      if (r == rank()) {
        std::copy_n(out, send_bytes[r], in);
      } else {
        mesh_.Announce(r, Signature::AllToAll(send_bytes[r]),
                       Signature::AllToAll(receive_bytes[r]));
        mesh_.Send(r, out, send_bytes[r]);
        mesh_.Receive(r, in, receive_bytes[r]);
      }
    }
    return Finish();
  }

 private:
  absl::Status Announce(const Signature& call) {
    if (!mesh_.Fail(CheckCall(call, size())).ok()) return Finish();
    for (const int peer : peers_) mesh_.Announce(peer, call, call);
    return absl::OkStatus();
  }

  // Completes the planned transfers. An error aborts both the mesh and the local communicator.
  absl::Status Finish(absl::Status status = absl::OkStatus()) {
    if (status.ok()) status = mesh_.Flush();
    if (!status.ok()) Abort(status);
    return mesh_.status();
  }

  static bool IsSmall(std::span<const int> ranks, const Summands& values) {
    return ranks.size() * values.bytes() <= kSmallSumBytes;
  }

  // Whether several ranks reach the other machines over one link. Data that each of them sent or
  // received by itself would then cross that link several times.
  bool SharesNetworkLinks() const {
    return !topology_.is_one_machine() && topology_.leaders.size() < topology_.all.size();
  }

  absl::Status SumForAll(const Summands& values) {
    const bool has_levels = algorithm_ == Algorithm::kHierarchical ||
                            (algorithm_ == Algorithm::kAuto && !topology_.is_one_machine() &&
                             !IsSmall(topology_.all, values));
    return has_levels ? SumInLevels(values) : SumAmong(topology_.all, values);
  }

  absl::Status SumAmong(std::span<const int> ranks, const Summands& values) {
    if (ranks.size() == 1) return absl::OkStatus();
    const bool chooses = algorithm_ == Algorithm::kAuto;
    if (algorithm_ == Algorithm::kOneDevice || (chooses && IsSmall(ranks, values))) {
      LS_TRY(sums_.AtFirst(ranks, values));
      return sums_.FromFirst(ranks, values);
    }
    return chooses && topology_.is_one_machine() ? sums_.Directly(ranks, values)
                                                 : sums_.InRing(ranks, values);
  }

  absl::Status SumInLevels(const Summands& values) {
    // Compare the signatures first, since a rank in a different call would never enter `local_`.
    if (local_) LS_TRY(mesh_.Flush());
    LS_TRY(local_ ? local_->AllReduce(values.data, values.count, values.dtype)
                  : sums_.AtFirst(topology_.local, values));
    if (rank() == topology_.local.front()) LS_TRY(SumAmong(topology_.leaders, values));
    return ShareLocally(values);
  }

  // Copies from the first rank of this machine to the others.
  absl::Status ShareLocally(const Summands& values) {
    return local_ ? local_->Broadcast(values.data, values.bytes(), 0)
                  : sums_.FromFirst(topology_.local, values);
  }

  // Broadcasts by scattering shares, which the ranks then pass on. The root's link thus carries the
  // data only twice.
  absl::Status Spread(const Summands& values, int root) {
    const Summands own = values.Share(size(), rank());
    for (const int peer : peers_) {
      const Summands theirs = values.Share(size(), peer);
      if (root == rank()) mesh_.Send(peer, theirs.data, theirs.bytes());
      if (root == peer) mesh_.Receive(peer, own.data, own.bytes());
    }
    LS_TRY(mesh_.Flush());
    for (const int peer : peers_) {
      const Summands theirs = values.Share(size(), peer);
      if (root != peer) mesh_.Send(peer, own.data, own.bytes());
      if (root != rank()) mesh_.Receive(peer, theirs.data, theirs.bytes());
    }
    return absl::OkStatus();
  }

  const Topology topology_;
  const Algorithm algorithm_;
  Mesh mesh_;
  TcpSums sums_;
  const std::unique_ptr<Communicator> local_;
  std::vector<int> peers_;  // The other ranks.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> ConnectTcp(Rendezvous& rendezvous,
                                                         const Topology& topology,
                                                         Algorithm algorithm,
                                                         std::unique_ptr<Communicator> local,
                                                         LinkTap* tap) {
  LS_TRY_ASSIGN(std::vector<PeerSocket> sockets,
                DialPeers(rendezvous, Transport::kTcp, topology.all));
  return std::make_unique<TcpCommunicator>(rendezvous, topology, std::move(sockets), algorithm,
                                           std::move(local), tap);
}

}  // namespace lockstep::host
