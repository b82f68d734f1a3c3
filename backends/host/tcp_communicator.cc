#include "backends/host/tcp_communicator.h"

#include <cstring>

#include "backends/host/dialer.h"
#include "backends/host/mesh.h"
#include "backends/host/sum.h"
#include "core/base/arithmetic.h"
#include "core/collective/signature.h"

namespace lockstep::host {
namespace {

using Kind = Signature::Kind;

// AllReduce works through its buffer in chunks of this size, which stay in the cache.
constexpr size_t kChunkBytes = 1 << 20;

class TcpCommunicator : public Communicator {
 public:
  TcpCommunicator(Rendezvous& rendezvous, std::vector<Fd> sockets, LinkTap* tap)
      : mesh_(rendezvous, std::move(sockets), tap),
        sent_(size()),
        expected_(size()),
        received_(size()),
        sources_(size()),
        inbox_(kChunkBytes + size() * sizeof(int64_t)) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) peers_.push_back(peer);
    }
  }

  int rank() const final { return mesh_.rank(); }
  int size() const final { return mesh_.size(); }
  void Abort(const absl::Status& reason) override { mesh_.Fail(reason).IgnoreError(); }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    LS_TRY(Agree({.kind = Kind::kAllocate, .count = static_cast<int64_t>(bytes)}));
    absl::StatusOr<Buffer> buffer = AllocatePages(bytes);
    LS_TRY(mesh_.Fail(buffer.status()));
    return buffer;
  }

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    LS_TRY(Agree({.kind = Kind::kAllReduce, .dtype = dtype, .count = count}));
    const auto chunk = static_cast<int64_t>(kChunkBytes / SizeOf(dtype));
    for (int64_t first = 0; first < count && size() > 1; first += chunk) {
      LS_TRY(ReduceChunk(static_cast<char*>(data) + first * SizeOf(dtype),
                         std::min(chunk, count - first), dtype));
    }
    return absl::OkStatus();
  }

  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    LS_TRY(Agree({.kind = Kind::kBroadcast, .root = root, .count = static_cast<int64_t>(bytes)}));
    for (const int peer : peers_) {
      if (root == rank()) mesh_.Send(peer, data, bytes);
      if (root == peer) mesh_.Receive(peer, data, bytes);
    }
    return mesh_.Flush();
  }

  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    LS_TRY(Agree({.kind = Kind::kAllGather, .count = static_cast<int64_t>(bytes)}));
    char* parts = static_cast<char*>(target);
    if (bytes > 0) std::memmove(parts + rank() * bytes, source, bytes);
    for (const int peer : peers_) {
      mesh_.Send(peer, source, bytes);
      mesh_.Receive(peer, parts + peer * bytes, bytes);
    }
    return mesh_.Flush();
  }

  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    CHECK(std::ssize(send_bytes) == size() && std::ssize(receive_bytes) == size());
    for (int r = 0; r < size(); ++r) {
      sent_[r] = {.kind = Kind::kAllToAll, .count = static_cast<int64_t>(send_bytes[r])};
      expected_[r] = {.kind = Kind::kAllToAll, .count = static_cast<int64_t>(receive_bytes[r])};
    }
    LS_TRY(CompareSignatures());
    const char* out = static_cast<const char*>(source);
    char* in = static_cast<char*>(target);
    for (int r = 0; r < size(); out += send_bytes[r], in += receive_bytes[r], ++r) {
      if (r == rank()) {
        std::copy_n(out, send_bytes[r], in);
      } else {
        mesh_.Send(r, out, send_bytes[r]);
        mesh_.Receive(r, in, receive_bytes[r]);
      }
    }
    return mesh_.Flush();
  }

 private:
  absl::Status Agree(const Signature& call) {
    LS_TRY(mesh_.Fail(CheckCall(call, size())));
    std::ranges::fill(sent_, call);
    std::ranges::fill(expected_, call);
    return CompareSignatures();
  }

  absl::Status CompareSignatures() {
    received_[rank()] = sent_[rank()];
    for (const int peer : peers_) {
      mesh_.Send(peer, &sent_[peer], sizeof(Signature));
      mesh_.Receive(peer, &received_[peer], sizeof(Signature));
    }
    LS_TRY(mesh_.Flush());
    for (int r = 0; r < size(); ++r) {
      LS_TRY(mesh_.Fail(CheckSameCall(rank(), expected_[r], r, received_[r])));
    }
    return absl::OkStatus();
  }

  // Each rank collects and sums one share of the chunk, then sends it to all. That moves as many
  // bytes as a ring does, and adds in rank order.
  absl::Status ReduceChunk(char* data, int64_t count, DType dtype) {
    const auto share_of = [&](int r) {
      const Range share = EvenShare(count, size(), r);
      return std::span(data + share.begin * SizeOf(dtype), share.size() * SizeOf(dtype));
    };
    const std::span<char> mine = share_of(rank());
    sources_[rank()] = mine.data();
    for (const int peer : peers_) {
      char* slot = inbox_.data() + peer * mine.size();
      sources_[peer] = slot;
      mesh_.Send(peer, share_of(peer).data(), share_of(peer).size());
      mesh_.Receive(peer, slot, mine.size());
    }
    LS_TRY(mesh_.Flush());
    Sum(dtype, sources_, static_cast<int64_t>(mine.size() / SizeOf(dtype)), mine.data());
    for (const int peer : peers_) {
      mesh_.Send(peer, mine.data(), mine.size());
      mesh_.Receive(peer, share_of(peer).data(), share_of(peer).size());
    }
    return mesh_.Flush();
  }

  Mesh mesh_;
  std::vector<int> peers_;  // The other ranks.
  // These four are by rank.
  std::vector<Signature> sent_;
  std::vector<Signature> expected_;
  std::vector<Signature> received_;
  std::vector<const char*> sources_;
  std::vector<char> inbox_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> ConnectTcp(Rendezvous& rendezvous, LinkTap* tap) {
  LS_TRY_ASSIGN(std::vector<Fd> sockets, DialAllPeers(rendezvous, Family::kTcp));
  return std::make_unique<TcpCommunicator>(rendezvous, std::move(sockets), tap);
}

}  // namespace lockstep::host
