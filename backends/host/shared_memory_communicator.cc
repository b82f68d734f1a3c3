// In an all-reduce, a rank sums its share of every rank's buffer and writes it back to them all,
// and in a reduce-scatter only to its twin. In the other calls it only reads its peers' memory. A
// call begins with each rank posting a header, which holds its signature and the place of its
// source data. That place is one of
//
//   the header itself, if the data is small;
//   a segment, if it came from Allocate;
//   nowhere, if it is private. All ranks then pass their data through a staging segment, one
//   window at a time.
//
// A rank also posts a checksum of each *offer*, which is a part of its data that peers will read,
// and of each sum that it writes. The reader compares it with the checksum of what it read.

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

  // The fields up to the first checksum fill one cache line, which is all that a peer fetches in a
  // tiny call.
  std::atomic<uint32_t> sequence;
  int32_t segment;
  Signature signature;
  size_t bytes;
  union {
    size_t offset;  // The data's offset in the segment.
    std::array<char, 16> tiny_payload;
  };
  // The index is the share in an all-reduce and the reader in an all-to-all. It is 0 if all peers
  // read the same bytes.
  std::array<FletcherSums, kMaxRanks> checksums;
  alignas(64) std::array<char, 4096> payload;
  std::array<size_t, kMaxRanks> send_bytes;  // Only an all_to_all sets these.
};

static_assert(offsetof(CallHeader, checksums) + sizeof(FletcherSums) == 64);

struct Extent {
  // Returns the part that lies in [first, first + size).
  Extent Within(size_t first, size_t size) const {
    const size_t begin = std::max(offset, first);
    return {begin, std::max(begin, std::min(offset + bytes, first + size)) - begin};
  }

  size_t offset = 0;
  size_t bytes = 0;
};

Extent ExtentOf(Range elements, DType dtype) {
  return {elements.begin * SizeOf(dtype), elements.size() * SizeOf(dtype)};
}

// What this rank takes from one rank's source data.
struct Piece {
  Extent source;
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
    offers_.reserve(size());
    addends_.reserve(size());
    read_.reserve(size());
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
    offers_.clear();
    LS_TRY(Agree(Signature::Allocate(bytes), nullptr, 0));
    absl::StatusOr<SharedSegment> segment = SharedSegment::Create(mesh_, bytes);
    LS_TRY(mesh_.Fail(segment.status()));
    return segments_.emplace_back(*std::move(segment)).own();
  }

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    return Reduce(Signature::AllReduce(count, dtype), static_cast<char*>(data), {});
  }

  absl::Status ReduceScatter(void* data, int64_t count, DType dtype,
                             std::span<const TwinnedSlice> slices) override {
    CHECK_EQ(std::ssize(slices), size());
    return Reduce(Signature::ReduceScatter(count, dtype, slices), static_cast<char*>(data),
                  algorithm_ == Algorithm::kAuto ? slices : slices.first(0));
  }

  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    char* const values = static_cast<char*>(data);
    const size_t own_bytes = root == rank() ? bytes : 0;
    offers_ = {{0, own_bytes}};
    LS_TRY(Agree(Signature::Broadcast(bytes, root), values, own_bytes));
    std::ranges::fill(pieces_, Piece());
    if (root != rank()) pieces_[root] = {{0, bytes}, values};
    return TakePieces(values, 0);
  }

  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    const char* const values = static_cast<const char*>(source);
    offers_ = {{0, bytes}};
    LS_TRY(Agree(Signature::AllGather(bytes), values, bytes));
    for (int r = 0; r < size(); ++r) {
      pieces_[r] = {{0, bytes}, static_cast<char*>(target) + r * bytes};
    }
    if (pieces_[rank()].target == values) pieces_[rank()] = {};
    return TakePieces(values, 0);
  }

  absl::Status AllGatherSlices(void* data, std::span<const Range> slices) override {
    CHECK_EQ(std::ssize(slices), size());
    char* const values = static_cast<char*>(data);
    const auto [offset, bytes] = ExtentOf(slices[rank()], DType::kU8);
    offers_ = {{0, bytes}};
    LS_TRY(Agree(Signature::AllGatherSlices(slices), values + offset, bytes));
    for (int r = 0; r < size(); ++r)
      pieces_[r] = {{0, static_cast<size_t>(slices[r].size())}, values + slices[r].begin};
    pieces_[rank()] = {};
    return TakePieces(values + offset, 0);
  }

  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> receive_bytes) override {
    CHECK(std::ssize(send_bytes) == size() && std::ssize(receive_bytes) == size());
    const char* const values = static_cast<const char*>(source);
    offers_.clear();
    size_t total = 0;
    for (int r = 0; r < size(); total += send_bytes[r++])
      offers_.push_back({total, r == rank() ? 0 : send_bytes[r]});
    LS_TRY(Agree(Signature::AllToAll(0), values, total, send_bytes));
    char* next = static_cast<char*>(target);
    for (int r = 0; r < size(); next += receive_bytes[r++]) {
      const auto& theirs = HeaderOf(r).send_bytes;
      LS_TRY(mesh_.Fail(CheckSameCall(rank(), Signature::AllToAll(receive_bytes[r]), r,
                                      Signature::AllToAll(theirs[rank()]))));
      pieces_[r] = {{std::reduce(theirs.begin(), theirs.begin() + rank()), receive_bytes[r]}, next};
    }
    return TakePieces(values, rank());
  }

 private:
  // With no `slices`, or unless all ranks' data lies in segments, every rank gets all of the sum.
  absl::Status Reduce(const Signature& call, char* values, std::span<const TwinnedSlice> slices) {
    const DType dtype = call.dtype;
    const size_t bytes = call.count * SizeOf(dtype);
    slices_ = slices;
    if (PlaceOf(values, bytes) == CallHeader::kInline) {
      offers_ = {{0, bytes}};
    } else {
      PlanShares(call.count, dtype);
    }
    NoteTappedTargets(values, bytes);
    LS_TRY(Agree(call, values, bytes));
    if (size() == 1) return absl::OkStatus();
    if (AllInline()) {
      targets_ = {values};
      return SumSources(all_, values, {0, call.count}, dtype, 0).status();
    }
    if (AllInSegments()) return ReduceShares(values, call.count, dtype);

    slices_ = {};
    char* const window = UseStaging();
    for (size_t first = 0; first < bytes; first += kWindowBytes) {
      const size_t window_bytes = std::min(kWindowBytes, bytes - first);
      const auto window_count = static_cast<int64_t>(window_bytes / SizeOf(dtype));
      PlanShares(window_count, dtype);
      Offer(values + first, 0, window_bytes, window);
      NoteTappedTargets(window, window_bytes);
      LS_TRY(barrier_.Sync());
      LS_TRY(ReduceShares(values + first, window_count, dtype));
    }
    return absl::OkStatus();
  }

  // Headers alternate between two slots. A rank that writes a header has passed a barrier of the
  // previous call, so every peer has finished the earlier call that used the same slot.
  CallHeader& HeaderOf(int r) const {
    return reinterpret_cast<CallHeader*>(headers_.of(r))[calls_ % 2];
  }

  CallHeader& OwnHeader() const { return headers_.own().as<CallHeader>()[calls_ % 2]; }

  // Returns the index of the data's segment, kInline or kPrivate.
  int32_t PlaceOf(const char* data, size_t bytes) const {
    for (size_t i = 0; i < segments_.size() && bytes > kSmallBytes; ++i) {
      const Buffer& own = segments_[i].own();
      if (!std::less()(data, own.data()) && !std::less()(own.data() + own.size(), data + bytes))
        return static_cast<int32_t>(i);
    }
    return bytes <= sizeof(CallHeader::payload) ? CallHeader::kInline : CallHeader::kPrivate;
  }

  // Writes the large payload before the header's first cache line, which peers may be polling.
  void Describe(const char* data, size_t bytes, CallHeader& header) {
    const int32_t segment = PlaceOf(data, bytes);
    if (segment == CallHeader::kInline) {
      Offer(data, 0, bytes, header.InlineData(bytes));
    } else if (segment != CallHeader::kPrivate) {
      Offer(data, 0, bytes, nullptr);
      header.offset = data - segments_[segment].own().data();
    }
    header.segment = segment;
    header.bytes = bytes;
  }

  // Posts the checksums of the parts of offers_ that lie in [first, first + bytes) of `data`. It
  // also copies those parts to `window`, which starts at `first`, unless that is null.
  void Offer(const char* data, size_t first, size_t bytes, char* window) {
    for (size_t i = 0; i < offers_.size() && size() > 1; ++i) {
      const Extent part = offers_[i].Within(first, bytes);
      if (part.bytes == 0) continue;
      char* const copy = window == nullptr ? nullptr : window + (part.offset - first);
      OwnHeader().checksums[i] = ChecksumOf(data + part.offset, part.bytes, copy);
    }
  }

  // Compares what this rank read with the checksum that `from` posted at `index`.
  absl::Status Verify(int from, int index, const FletcherSums& read) {
    if (read == HeaderOf(from).checksums[index]) return absl::OkStatus();
    return mesh_.Fail(ChecksumMismatch(mesh_.InGroup(from), mesh_.InGroup(rank())));
  }

  // Posts this rank's header with offers_, checks all headers, and sets sources_. A source is null
  // if it is private.
  absl::Status Agree(const Signature& call, const char* data, size_t bytes,
                     std::span<const size_t> send_bytes = {}) {
    LS_TRY(mesh_.Fail(CheckCall(call, size())));
    ++calls_;
    CallHeader& own = OwnHeader();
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

  // Sums `elements` over `ranks` into targets_, verifies the peers' addends against their checksums
  // at `index`, and returns the checksum of the sum. This rank's addend comes from `values`.
  absl::StatusOr<FletcherSums> SumSources(std::span<const int> ranks, const char* values,
                                          Range elements, DType dtype, int index) {
    const auto [offset, bytes] = ExtentOf(elements, dtype);
    if (bytes == 0) return FletcherSums();
    addends_.clear();
    for (const int r : ranks) {
      const char*& addend = addends_.emplace_back((r == rank() ? values : sources_[r]) + offset);
      if (!IsTapped(r)) continue;
      std::vector<char>& arrived = tapped_[r];
      arrived.resize(std::max(arrived.size(), bytes));
      tap_->Deliver(mesh_.InGroup(r), std::exchange(addend, arrived.data()), arrived.data(), bytes);
    }
    for (char*& target : targets_) target += offset;
    const size_t own = std::ranges::find(ranks, rank()) - ranks.begin();
    read_.resize(ranks.size());
    const FletcherSums sum = SumAndChecksum(dtype, addends_, elements.size(), targets_, own, read_);
    for (size_t i = 0; i < ranks.size(); ++i) {
      if (i != own) LS_TRY(Verify(ranks[i], index, read_[i]));
    }
    return sum;
  }

  // Sums the share of rank `r` into targets_, and posts the checksum of the sum.
  absl::Status SumShare(int r, std::span<const int> ranks, const char* values, int64_t count,
                        DType dtype) {
    LS_TRY_ASSIGN(OwnHeader().checksums[r], SumSources(ranks, values, ShareOf(r, count), dtype, r));
    return absl::OkStatus();
  }

  // Returns the elements whose sum rank `r` finishes.
  Range ShareOf(int r, int64_t count) const {
    if (!slices_.empty()) return slices_[r].elements;
    if (algorithm_ == Algorithm::kOneDevice) return {0, r == 0 ? count : 0};
    return EvenShare(count, size(), r);
  }

  bool GetsShareOf(int receiver, int r) const {
    return slices_.empty() || slices_[r].twin == receiver;
  }

  int RankBefore(int hops) const { return (rank() + size() - hops) % size(); }

  // Sets offers_ to the shares that peers read as they are. In a ring that is only the first to
  // travel, since this rank adds to the others before it passes them on.
  void PlanShares(int64_t count, DType dtype) {
    offers_.clear();
    for (int r = 0; r < size(); ++r) {
      const bool is_read = algorithm_ == Algorithm::kRing ? r == RankBefore(1) : r != rank();
      offers_.push_back(is_read ? ExtentOf(ShareOf(r, count), dtype) : Extent());
    }
  }

  // Each rank finishes the sum of its share, and writes it to its `values` and its peers' sources_.
  // This rank's source is either `values` or a window. A rank that read a wrong addend never comes
  // to the next barrier, so none of its peers returns the wrong sum.
  absl::Status ReduceShares(char* values, int64_t count, DType dtype) {
    char* const shared = sources_[rank()];
    const std::array pair = {RankBefore(1), rank()};
    const bool is_ring = algorithm_ == Algorithm::kRing;
    for (int hop = 1; is_ring && hop < size() - 1; ++hop) {
      targets_ = {shared};
      LS_TRY(SumShare(RankBefore(1 + hop), pair, values, count, dtype));
      LS_TRY(barrier_.Sync());
    }
    targets_.clear();
    for (int r = 0; r < size(); ++r) {
      if (r == rank() || GetsShareOf(r, rank()))
        targets_.push_back(r == rank() ? values : sources_[r]);
    }
    LS_TRY(SumShare(rank(), is_ring ? std::span<const int>(pair) : all_, values, count, dtype));
    LS_TRY(barrier_.Sync());
    for (int r = 0; r < size(); ++r) {
      const auto [offset, bytes] = ExtentOf(ShareOf(r, count), dtype);
      if (r == rank() || bytes == 0 || !GetsShareOf(rank(), r)) continue;
      if (IsTapped(r)) TapWrite(r, offset, bytes);
      char* const copy = shared == values ? nullptr : values + offset;
      LS_TRY(Verify(r, r, ChecksumOf(shared + offset, bytes, copy)));
    }
    return absl::OkStatus();
  }

  // A tap cannot intercept a peer's writes to this rank's memory. So this saves the buffer first,
  // and TapWrite afterwards replays a write through the tap.
  void NoteTappedTargets(const char* own, size_t bytes) {
    before_writes_.clear();
    if (tap_ != nullptr && std::ranges::any_of(all_, [&](int r) { return IsTapped(r); }))
      before_writes_.assign(own, own + bytes);
  }
  void TapWrite(int from, size_t offset, size_t bytes) {
    if (before_writes_.empty()) return;
    char* const written = sources_[rank()] + offset;
    char* const spare = before_writes_.data() + offset;
    std::swap_ranges(written, written + bytes, spare);
    tap_->Deliver(mesh_.InGroup(from), spare, written, bytes);
  }

  // Copies the parts of pieces_ that lie in [first, first + bytes), where the peers' sources_ now
  // start, and verifies them against the checksums at `index`.
  absl::Status CopyPieces(const char* own_source, size_t first, size_t bytes, int index) {
    for (int r = 0; r < size(); ++r) {
      const Extent part = pieces_[r].source.Within(first, bytes);
      if (part.bytes == 0) continue;
      char* const target = pieces_[r].target + (part.offset - pieces_[r].source.offset);
      if (r == rank()) {
        std::memcpy(target, own_source + part.offset, part.bytes);
        continue;
      }
      const char* const source = sources_[r] + (part.offset - first);
      if (IsTapped(r)) {
        tap_->Deliver(mesh_.InGroup(r), source, target, part.bytes);
        LS_TRY(Verify(r, index, ChecksumOf(target, part.bytes)));
      } else {
        LS_TRY(Verify(r, index, ChecksumOf(source, part.bytes, target)));
      }
    }
    return absl::OkStatus();
  }

  absl::Status TakePieces(const char* own_source, int index) {
    size_t longest = 0;
    for (int r = 0; r < size(); ++r) longest = std::max(longest, HeaderOf(r).bytes);
    if (!AnyPrivate()) {
      LS_TRY(CopyPieces(own_source, 0, longest, index));
      return AllInline() ? absl::OkStatus() : barrier_.Sync();
    }
    char* const window = UseStaging();
    for (size_t first = 0; first < longest; first += kWindowBytes) {
      Offer(own_source, first, kWindowBytes, window);
      LS_TRY(barrier_.Sync());
      LS_TRY(CopyPieces(own_source, first, kWindowBytes, index));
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
  std::span<const TwinnedSlice> slices_;  // Of the present sum, if it is scattered.
  std::vector<Extent> offers_;            // Indexed as CallHeader::checksums is.
  std::vector<const char*> addends_;
  std::vector<FletcherSums> read_;  // The checksums of addends_.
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
