#include "backends/host/tcp_sums.h"

#include <algorithm>

#include "backends/host/sum.h"

namespace lockstep::host {
namespace {

// A rank receives this much before it sums, so that the data stays in the cache.
constexpr size_t kChunkBytes = 1 << 20;
constexpr size_t kSegmentBytes = 256 << 10;
constexpr int64_t kMostSegments = 4;  // The most segments in one rank's share of a block.

}  // namespace

template <typename Work>
absl::Status TcpSums::InChunks(const Summands& values, size_t chunk_bytes, Work work) {
  const auto chunk = std::max<int64_t>(1, static_cast<int64_t>(chunk_bytes / SizeOf(values.dtype)));
  for (int64_t first = 0; first < values.count; first += chunk) {
    LS_TRY(work(values.Part({first, std::min(first + chunk, values.count)})));
  }
  return absl::OkStatus();
}

char* TcpSums::Inbox(size_t bytes) {
  inbox_.resize(std::max(inbox_.size(), bytes));
  return inbox_.data();
}

// Receives every rank's part and sums them into `own`. It also completes the planned sends.
absl::Status TcpSums::CollectAndSum(std::span<const int> ranks, const Summands& own) {
  char* next = Inbox(ranks.size() * own.bytes());
  sources_.clear();
  for (const int rank : ranks) {
    sources_.push_back(rank == mesh_.rank() ? own.data : next);
    if (rank != mesh_.rank())
      mesh_.Receive(rank, std::exchange(next, next + own.bytes()), own.bytes());
  }
  LS_TRY(mesh_.Flush());
  Sum(own.dtype, sources_, own.count, own.data);
  return absl::OkStatus();
}

absl::Status TcpSums::Directly(std::span<const int> ranks, const Summands& values) {
  const int64_t size = std::ssize(ranks);
  const int64_t self = std::ranges::find(ranks, mesh_.rank()) - ranks.begin();
  return InChunks(values, kChunkBytes, [&](const Summands& chunk) {
    const Summands own = chunk.Share(size, self);
    for (int64_t i = 0; i < size; ++i) {
      if (const Summands theirs = chunk.Share(size, i); i != self)
        mesh_.Send(ranks[i], theirs.data, theirs.bytes());
    }
    LS_TRY(CollectAndSum(ranks, own));
    for (int64_t i = 0; i < size; ++i) {
      if (i == self) continue;
      const Summands theirs = chunk.Share(size, i);
      mesh_.Send(ranks[i], own.data, own.bytes());
      mesh_.Receive(ranks[i], theirs.data, theirs.bytes());
    }
    return mesh_.Flush();
  });
}

absl::Status TcpSums::Scattered(std::span<const int> ranks, const Summands& values,
                                std::span<const TwinnedSlice> slices) {
  const int self = mesh_.rank();
  int64_t longest = 0;
  for (const TwinnedSlice& slice : slices) longest = std::max(longest, slice.elements.size());
  const auto step = static_cast<int64_t>(kSegmentBytes / SizeOf(values.dtype));
  for (int64_t first = 0; first < longest; first += step) {
    const auto segment = [&](int rank) {
      return values.Part(slices[rank].elements.Window(first, step));
    };
    for (const int rank : ranks) {
      if (rank != self) mesh_.Send(rank, segment(rank).data, segment(rank).bytes());
    }
    LS_TRY(CollectAndSum(ranks, segment(self)));
  }
  for (const int rank : ranks) {
    if (rank == self) continue;
    const Summands own = values.Part(slices[self].elements);
    const Summands theirs = values.Part(slices[rank].elements);
    if (slices[self].twin == rank) mesh_.Send(rank, own.data, own.bytes());
    if (slices[rank].twin == self) mesh_.Receive(rank, theirs.data, theirs.bytes());
  }
  return mesh_.Flush();
}

absl::Status TcpSums::InRing(std::span<const int> ranks, const Summands& values) {
  return InChunks(values, ranks.size() * kMostSegments * kSegmentBytes,
                  [&](const Summands& block) { return CirculateBlock(ranks, block); });
}

// A message is one segment on one hop. In each hop, a rank sends what it received in the hop
// before.
absl::Status TcpSums::CirculateBlock(std::span<const int> ranks, const Summands& block) {
  const int64_t size = std::ssize(ranks);
  const int64_t self = std::ranges::find(ranks, mesh_.rank()) - ranks.begin();
  const int left = ranks[(self + size - 1) % size];
  const int right = ranks[(self + 1) % size];
  const int64_t segments = DivideRoundingUp(static_cast<int64_t>(block.bytes()),
                                            size * static_cast<int64_t>(kSegmentBytes));
  const int64_t messages = 2 * (size - 1) * segments;
  const auto message = [&](int64_t index) {
    return block.Share(size, (self + 2 * size - index / segments) % size)
        .Share(segments, index % segments);
  };
  char* const inbox = Inbox(block.Share(size, 0).Share(segments, 0).bytes() + 2 * sizeof(int64_t));

  int64_t sent = 0;
  int64_t received = 0;
  bool is_awaited = false;
  while (sent < messages || received < messages) {
    while (sent < std::min(messages, received + segments) && !mesh_.is_sending(right)) {
      const Summands out = message(sent++);
      mesh_.Send(right, out.data, out.bytes());
    }
    const Summands in = message(std::min(received, messages - 1) + segments);
    const bool is_summed = received < messages / 2;
    if (received < messages && !std::exchange(is_awaited, true))
      mesh_.Receive(left, is_summed ? inbox : in.data, in.bytes());
    // An empty message is complete at once, and then there may be more to send.
    if (in.count > 0 || received == messages) LS_TRY(mesh_.MoveUntilOneEnds());
    if (received == messages || mesh_.is_receiving(left)) continue;
    if (is_summed) Sum(in.dtype, std::array<const char*, 2>{inbox, in.data}, in.count, in.data);
    is_awaited = false;
    ++received;
  }
  return mesh_.Flush();
}

absl::Status TcpSums::AtFirst(std::span<const int> ranks, const Summands& values) {
  if (ranks.size() == 1) return absl::OkStatus();
  return InChunks(values, kChunkBytes / ranks.size(), [&](const Summands& chunk) {
    if (mesh_.rank() == ranks.front()) return CollectAndSum(ranks, chunk);
    mesh_.Send(ranks.front(), chunk.data, chunk.bytes());
    return mesh_.Flush();
  });
}

absl::Status TcpSums::FromFirst(std::span<const int> ranks, const Summands& values) {
  for (const int rank : ranks.subspan(1)) {
    if (mesh_.rank() == ranks.front()) mesh_.Send(rank, values.data, values.bytes());
    if (mesh_.rank() == rank) mesh_.Receive(ranks.front(), values.data, values.bytes());
  }
  return mesh_.Flush();
}

}  // namespace lockstep::host
