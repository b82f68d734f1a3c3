// In an all-reduce, a rank sums its share of every rank's buffer and writes it back to them all. In
// the other calls it only reads its peers' memory. A call begins with each rank posting a header,
// which holds its signature and the place of its source data. That place is one of
//
//   the header itself, if the data is small;
//   a segment, if it came from Allocate;
//   nowhere, if it is private. All ranks then pass their data through a staging segment, one
//   window at a time.

#include "backends/host/shared_memory_communicator.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <map>
#include <numeric>

#include "backends/host/dialer.h"
#include "backends/host/shared_barrier.h"
#include "backends/host/sum.h"
#include "core/base/arithmetic.h"
#include "core/collective/signature.h"

namespace lockstep::host {
namespace {

constexpr int kMaxRanks = 512;
constexpr size_t kWindowBytes = 512 << 10;
// Up to this size, copying data into the header costs less than the second barrier that it saves.
constexpr size_t kSmallBytes = 256;

struct CallHeader {
  static constexpr int32_t kInline = -1;
  static constexpr int32_t kPrivate = -2;

  char* InlineData(size_t size) {
    return size <= sizeof(tiny_payload) ? tiny_payload.data() : payload.data();
  }

  // The fields before `payload` fill one cache line, which is all that a peer fetches in a tiny
  // call.
  std::atomic<uint32_t> sequence;
  int32_t segment;
  Signature signature;
  size_t bytes;
  union {
    size_t offset;  // The data's offset in the segment.
    std::array<char, 32> tiny_payload;
  };
  alignas(64) std::array<char, 4096> payload;
  std::array<size_t, kMaxRanks> send_bytes;  // Only an all_to_all sets these.
};

static_assert(offsetof(CallHeader, payload) == 64);

// What this rank takes from one rank's source data.
struct Piece {
  size_t offset = 0;
  size_t bytes = 0;
  char* target = nullptr;
};

class SharedMemoryCommunicator : public Communicator {
 public:
  SharedMemoryCommunicator(Rendezvous& rendezvous, const std::vector<int>& ranks,
                           std::vector<PeerSocket> sockets, Algorithm algorithm, LinkTap* tap)
      : mesh_(rendezvous, ranks, std::move(sockets)),
        algorithm_(algorithm),
        tap_(tap),
        all_(size()),
        sources_(size()),
        pieces_(size()) {
    std::iota(all_.begin(), all_.end(), 0);
    addends_.reserve(size());
    targets_.reserve(size());
  }

  absl::Status CreateSharedState() {
    LS_TRY_ASSIGN(barrier_, SharedBarrier::Create(mesh_));
    LS_TRY_ASSIGN(headers_, SharedSegment::Create(mesh_, 2 * sizeof(CallHeader)));
    LS_TRY_ASSIGN(staging_, SharedSegment::Create(mesh_, kWindowBytes));
    return absl::OkStatus();
  }

  int rank() const final { return mesh_.rank(); }
  int size() const final { return mesh_.size(); }
  void Abort(const absl::Status& reason) override { mesh_.Fail(reason).IgnoreError(); }

  absl::Status ProbePeers() const override { return mesh_.ProbeAll(); }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    LS_TRY(Agree(Signature::Allocate(bytes), nullptr, 0));
    absl::StatusOr<SharedSegment> segment = SharedSegment::Create(mesh_, bytes);
    LS_TRY(mesh_.Fail(segment.status()));
    return segments_.emplace_back(*std::move(segment)).own();
  }

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    char* const values = static_cast<char*>(data);
    const size_t bytes = count * SizeOf(dtype);
    NoteTappedTargets(values, bytes);
    LS_TRY(Agree(Signature::AllReduce(count, dtype), values, bytes));
    if (size() == 1) return absl::OkStatus();
    if (AllInline()) {
      SumShares(dtype, {0, count}, all_, {&values, 1});
      return absl::OkStatus();
    }
    if (AllInSegments()) return ReduceInPlace(count, dtype);

    char* const window = UseStaging();
    for (size_t first = 0; first < bytes; first += kWindowBytes) {
      const size_t window_bytes = std::min(kWindowBytes, bytes - first);
      std::memcpy(window, values + first, window_bytes);
      NoteTappedTargets(window, window_bytes);
      LS_TRY(barrier_.Sync());
      LS_TRY(ReduceInPlace(static_cast<int64_t>(window_bytes / SizeOf(dtype)), dtype));
      std::memcpy(values + first, window, window_bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    char* const values = static_cast<char*>(data);
    LS_TRY(Agree(Signature::Broadcast(bytes, root), values, root == rank() ? bytes : 0));
    std::ranges::fill(pieces_, Piece());
    if (root != rank()) pieces_[root] = {0, bytes, values};
    return TakePieces(values);
  }

  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    const char* const values = static_cast<const char*>(source);
    LS_TRY(Agree(Signature::AllGather(bytes), values, bytes));
    for (int r = 0; r < size(); ++r) {
      pieces_[r] = {0, bytes, static_cast<char*>(target) + r * bytes};
    }
    if (pieces_[rank()].target == values) pieces_[rank()] = {};
    return TakePieces(values);
  }

  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    CHECK(std::ssize(send_bytes) == size() && std::ssize(receive_bytes) == size());
    const char* const values = static_cast<const char*>(source);
    LS_TRY(Agree(Signature::AllToAll(0), values, std::reduce(send_bytes.begin(), send_bytes.end()),
                 send_bytes));
    char* next = static_cast<char*>(target);
    for (int r = 0; r < size(); next += receive_bytes[r++]) {
      const auto& theirs = HeaderOf(r).send_bytes;
      LS_TRY(mesh_.Fail(CheckSameCall(rank(), Signature::AllToAll(receive_bytes[r]), r,
                                      Signature::AllToAll(theirs[rank()]))));
      pieces_[r] = {std::reduce(theirs.begin(), theirs.begin() + rank()), receive_bytes[r], next};
    }
    return TakePieces(values);
  }

 private:
  // Headers alternate between two slots. A rank that writes a header has passed a barrier of the
  // previous call, so every peer has finished the earlier call that used the same slot.
  CallHeader& HeaderOf(int r) const {
    return reinterpret_cast<CallHeader*>(headers_.of(r))[calls_ % 2];
  }

  // Writes the large payload before the header's first cache line, which peers may be polling.
  void Describe(const char* data, size_t bytes, CallHeader& header) const {
    int32_t segment = CallHeader::kPrivate;
    for (size_t i = 0; i < segments_.size() && bytes > kSmallBytes; ++i) {
      const Buffer& own = segments_[i].own();
      if (std::less()(data, own.data()) || std::less()(own.data() + own.size(), data + bytes)) {
        continue;
      }
      segment = static_cast<int32_t>(i);
      header.offset = data - own.data();
    }
    if (segment == CallHeader::kPrivate && bytes <= header.payload.size()) {
      segment = CallHeader::kInline;
      std::copy_n(data, bytes, header.InlineData(bytes));
    }
    header.segment = segment;
    header.bytes = bytes;
  }

  // Posts this rank's header, checks all headers, and sets sources_. A source is null if it is
  // private.
  absl::Status Agree(const Signature& call, const char* data, size_t bytes,
                     std::span<const size_t> send_bytes = {}) {
    LS_TRY(mesh_.Fail(CheckCall(call, size())));
    CallHeader& own = headers_.own().as<CallHeader>()[++calls_ % 2];
    std::ranges::copy(send_bytes, own.send_bytes.begin());
    Describe(data, bytes, own);
    own.signature = call;
    LS_TRY(barrier_.SyncBy(headers_,
                           calls_ % 2 * sizeof(CallHeader) + offsetof(CallHeader, sequence),
                           static_cast<uint32_t>((calls_ + 1) / 2)));
    for (int r = 0; r < size(); ++r) {
      CallHeader& header = HeaderOf(r);
      LS_TRY(mesh_.Fail(CheckSameCall(rank(), call, r, header.signature)));
      sources_[r] =
          header.segment == CallHeader::kInline ? header.InlineData(header.bytes) : nullptr;
      if (header.segment >= 0) sources_[r] = segments_.at(header.segment).of(r) + header.offset;
    }
    return absl::OkStatus();
  }

  bool AnyPrivate() const { return std::ranges::count(sources_, nullptr) > 0; }

  // If all data is inline, no peer reads the caller's buffers, and the call needs no closing
  // barrier.
  bool AllInline() const {
    return std::ranges::all_of(all_,
                               [&](int r) { return HeaderOf(r).segment == CallHeader::kInline; });
  }
  bool AllInSegments() const {
    return std::ranges::all_of(all_, [&](int r) { return HeaderOf(r).segment >= 0; });
  }

  // Points sources_ at the staging windows, and returns this rank's window.
  char* UseStaging() {
    for (int r = 0; r < size(); ++r) sources_[r] = staging_.of(r);
    return staging_.own().data();
  }

  bool IsTapped(int from) const {
    return tap_ != nullptr && from != rank() && tap_->Taps(mesh_.InGroup(from));
  }

  void Take(int from, char* target, const char* source, size_t bytes) {
    if (IsTapped(from)) return tap_->Deliver(mesh_.InGroup(from), source, target, bytes);
    std::memcpy(target, source, bytes);
  }

  // Sums the elements `share` of the sources_ of `ranks`, and writes them to each of `buffers`.
  void SumShares(DType dtype, Range share, std::span<const int> ranks,
                 std::span<char* const> buffers) {
    const size_t offset = share.begin * SizeOf(dtype);
    const size_t bytes = share.size() * SizeOf(dtype);
    addends_.clear();
    for (const int r : ranks) {
      const char*& addend = addends_.emplace_back(sources_[r] + offset);
      if (!IsTapped(r)) continue;
      std::vector<char>& arrived = tapped_[r];
      arrived.resize(std::max(arrived.size(), bytes));
      tap_->Deliver(mesh_.InGroup(r), std::exchange(addend, arrived.data()), arrived.data(), bytes);
    }
    targets_.clear();
    for (char* buffer : buffers) targets_.push_back(buffer + offset);
    Sum(dtype, addends_, share.size(), targets_);
  }

  // Returns the elements whose sum rank `r` finishes.
  Range ShareOf(int r, int64_t count) const {
    if (algorithm_ == Algorithm::kOneDevice) return {0, r == 0 ? count : 0};
    return EvenShare(count, size(), r);
  }

  // Each rank finishes the sum of its share of sources_, and writes it to all of them.
  absl::Status ReduceInPlace(int64_t count, DType dtype) {
    const std::array pair = {(rank() + size() - 1) % size(), rank()};
    const bool is_ring = algorithm_ == Algorithm::kRing;
    for (int hop = 1; is_ring && hop < size() - 1; ++hop) {
      SumShares(dtype, ShareOf((rank() + size() - 1 - hop) % size(), count), pair,
                {&sources_[rank()], 1});
      LS_TRY(barrier_.Sync());
    }
    SumShares(dtype, ShareOf(rank(), count), is_ring ? std::span<const int>(pair) : all_, sources_);
    LS_TRY(barrier_.Sync());
    TapWrites(count, SizeOf(dtype));
    return absl::OkStatus();
  }

  // A tap cannot intercept a peer's writes to this rank's memory. So this saves the buffer first,
  // and TapWrites afterwards replays the writes through the tap.
  void NoteTappedTargets(const char* own, size_t bytes) {
    before_writes_.clear();
    if (tap_ != nullptr && std::ranges::any_of(all_, [&](int r) { return IsTapped(r); }))
      before_writes_.assign(own, own + bytes);
  }
  void TapWrites(int64_t count, size_t width) {
    for (int r = 0; r < size() && !before_writes_.empty(); ++r) {
      const Range share = ShareOf(r, count);
      if (!IsTapped(r) || share.size() == 0) continue;
      char* const written = sources_[rank()] + share.begin * width;
      char* const spare = before_writes_.data() + share.begin * width;
      std::swap_ranges(written, written + share.size() * width, spare);
      tap_->Deliver(mesh_.InGroup(r), spare, written, share.size() * width);
    }
  }

  // Copies the parts of pieces_ that lie in [first, first + bytes), where sources_ now start.
  void CopyPieces(size_t first, size_t bytes) {
    for (int r = 0; r < size(); ++r) {
      const Piece& piece = pieces_[r];
      const size_t begin = std::max(piece.offset, first);
      const size_t end = std::min(piece.offset + piece.bytes, first + bytes);
      if (begin >= end) continue;
      Take(r, piece.target + (begin - piece.offset), sources_[r] + (begin - first), end - begin);
    }
  }

  absl::Status TakePieces(const char* own_source) {
    size_t longest = 0;
    for (int r = 0; r < size(); ++r) longest = std::max(longest, HeaderOf(r).bytes);
    if (!AnyPrivate()) {
      CopyPieces(0, longest);
      return AllInline() ? absl::OkStatus() : barrier_.Sync();
    }
    char* const window = UseStaging();
    const size_t own_bytes = HeaderOf(rank()).bytes;
    for (size_t first = 0; first < longest; first += kWindowBytes) {
      if (first < own_bytes) {
        std::memcpy(window, own_source + first, std::min(kWindowBytes, own_bytes - first));
      }
      LS_TRY(barrier_.Sync());
      CopyPieces(first, kWindowBytes);
      LS_TRY(barrier_.Sync());
    }
    return absl::OkStatus();
  }

  Mesh mesh_;
  const Algorithm algorithm_;
  LinkTap* const tap_;
  std::map<int, std::vector<char>> tapped_;  // What came through the tap, by rank.
  std::vector<char> before_writes_;  // A copy of this rank's buffer, while a link is tapped.
  SharedBarrier barrier_;
  SharedSegment headers_;
  SharedSegment staging_;
  std::vector<SharedSegment> segments_;
  uint64_t calls_ = 0;
  std::vector<const char*> addends_;
  std::vector<char*> targets_;

  // These three are indexed by rank.
  std::vector<int> all_;
  std::vector<char*> sources_;
  std::vector<Piece> pieces_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> ConnectSharedMemory(Rendezvous& rendezvous,
                                                                  const std::vector<int>& ranks,
                                                                  Algorithm algorithm,
                                                                  LinkTap* tap) {
  if (ranks.size() > kMaxRanks) {
    return Invalid("shared memory serves at most ", kMaxRanks, " ranks");
  }
  LS_TRY_ASSIGN(std::vector<PeerSocket> sockets, DialPeers(rendezvous, Transport::kUnix, ranks));
  auto communicator = std::make_unique<SharedMemoryCommunicator>(
      rendezvous, ranks, std::move(sockets), algorithm, tap);
  LS_TRY(communicator->CreateSharedState());
  return communicator;
}

}  // namespace lockstep::host
