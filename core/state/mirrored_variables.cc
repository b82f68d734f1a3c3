#include "core/state/mirrored_variables.h"

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "core/base/fault.h"
#include "core/base/hash.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

constexpr size_t kChunkBytes = 1 << 20;

// Each collective has a fixed cost, which on a GPU is that of sending many megabytes. The size may
// not depend on the device, as all ranks must agree on it.
size_t SentChunkBytes(size_t whole) {
  constexpr size_t kChunks = 16;
  return kChunkBytes * std::clamp<size_t>(whole / kChunks / kChunkBytes, 1, 32);
}

// Copies part of `whole` to the start of `chunk` or back, and waits for it.
enum class Direction { kToChunk, kFromChunk };
absl::Status CopyChunk(Stream& stream, Region& whole, size_t offset, Region& chunk,
                       Direction direction) {
  char* target = chunk.data();
  char* source = whole.data() + offset;
  if (direction == Direction::kFromChunk) std::swap(target, source);
  for (Region* region : {&whole, &chunk}) LS_TRY(region->BeginUse(stream));
  LS_TRY(stream.Copy(target, source, std::min(chunk.size(), whole.size() - offset)));
  for (Region* region : {&whole, &chunk}) LS_TRY(region->EndUse(stream));
  return chunk.AwaitIdle();
}

absl::StatusOr<uint64_t> HashOf(Region& region, Device& device, Stream& stream) {
  LS_TRY_ASSIGN(Region chunk, Region::Pinned(device, kChunkBytes));
  Hasher hasher;
  for (size_t offset = 0; offset < region.size(); offset += kChunkBytes) {
    LS_TRY(CopyChunk(stream, region, offset, chunk, Direction::kToChunk));
    hasher.Add({chunk.data(), std::min(kChunkBytes, region.size() - offset)});
  }
  return hasher.hash();
}

}  // namespace

absl::Status UploadPiece(Stream& stream, Region& target, size_t offset, std::string_view bytes) {
  CHECK_LE(offset + bytes.size(), target.size());
  LS_TRY(target.BeginUse(stream));
  LS_TRY(stream.Copy(target.data() + offset, bytes.data(), bytes.size()));
  LS_TRY(target.EndUse(stream));
  return target.AwaitIdle();
}

absl::Status MirroredVariables::Clear() {
  if (region_.data() == nullptr) {
    LS_TRY_ASSIGN(region_, Region::OnDevice(device_, bytes_));
  }
  return bytes_ > 0 ? Zero(stream_, region_) : absl::OkStatus();
}

absl::Status MirroredVariables::Release() {
  LS_TRY(region_.AwaitIdle());
  region_ = Region();
  return absl::OkStatus();
}

absl::Status MirroredVariables::Assign(std::span<const char> values) {
  CHECK_EQ(values.size(), bytes_);
  if (region_.data() == nullptr) {
    LS_TRY_ASSIGN(region_, Region::OnDevice(device_, bytes_));
  }
  return Upload(stream_, region_, values.data());
}

absl::StatusOr<uint64_t> MirroredVariables::Hash() { return HashOf(region_, device_, stream_); }

// The copy goes through a separate chunk, since a collective that fails may spoil the memory that
// it was given.
absl::Status MirroredVariables::Mirror(const RankContext& rank, int root, uint64_t expected,
                                       bool receives) {
  Communicator& communicator = rank.communicator;
  const size_t chunk_bytes = SentChunkBytes(bytes_);
  LS_TRY_ASSIGN(const Buffer shared, communicator.Allocate(chunk_bytes));
  LS_TRY_ASSIGN(Region chunk, Region::Over(device_, shared.Slice(0, chunk_bytes)));
  LS_TRY_ASSIGN(Region arrived, Region::OnDevice(device_, receives ? bytes_ : 0));
  for (size_t offset = 0; offset < bytes_; offset += chunk_bytes) {
    if (communicator.rank() == root) {
      LS_TRY(CopyChunk(stream_, region_, offset, chunk, Direction::kToChunk));
    }
    LS_TRY(communicator.Broadcast(chunk.data(), std::min(chunk_bytes, bytes_ - offset), root));
    if (receives) LS_TRY(CopyChunk(stream_, arrived, offset, chunk, Direction::kFromChunk));
  }
  uint64_t hash = expected;
  if (receives) {
    LS_TRY_ASSIGN(hash, HashOf(arrived, device_, stream_));
  }
  LS_TRY_ASSIGN(
      const auto verdicts,
      rank.rendezvous.Exchange("state received", hash == expected ? "" : "bad", kSetupTimeout));
  std::vector<int> spoiled;
  for (int r = 0; r < std::ssize(verdicts); ++r) {
    if (!verdicts[r].empty()) spoiled.push_back(r);
  }
  if (!spoiled.empty()) {
    return AsFault(fault::kBadLink,
                   absl::DataLossError(absl::StrCat("the weights on ", NameRanks(spoiled),
                                                    " did not arrive as sent by rank ", root)),
                   spoiled);
  }
  if (!receives) return absl::OkStatus();
  LS_TRY(region_.AwaitIdle());
  region_ = std::move(arrived);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<char>> MirroredVariables::ReadAgreed(Rendezvous& rendezvous) {
  std::vector<char> copy(bytes_);
  LS_TRY(Download(stream_, copy.data(), region_));
  const std::string own = absl::StrCat(HashBytes({copy.data(), copy.size()}));
  LS_TRY_ASSIGN(const auto texts, rendezvous.Exchange("state read", own, kSetupTimeout));
  std::vector<std::optional<uint64_t>> hashes;
  for (const std::string& text : texts) CHECK(absl::SimpleAtoi(text, &*hashes.emplace_back(0)));
  LS_TRY(CheckCopiesAgree(hashes));
  return copy;
}

absl::Status CheckCopiesAgree(std::span<const std::optional<uint64_t>> hashes) {
  std::map<uint64_t, size_t> holders;
  size_t copies = 0;
  for (const std::optional<uint64_t>& hash : hashes) {
    if (!hash) continue;
    ++holders[*hash];
    ++copies;
  }
  if (holders.size() <= 1) return absl::OkStatus();
  std::vector<int> outvoted;
  for (int rank = 0; rank < std::ssize(hashes); ++rank) {
    if (hashes[rank] && 2 * holders[*hashes[rank]] <= copies) outvoted.push_back(rank);
  }
  return AsFault(fault::kReplicaMismatch,
                 absl::DataLossError(absl::StrCat(
                     "the weights on ", NameRanks(outvoted), " have come to differ from ",
                     outvoted.size() == copies ? "each other" : "the other ranks'")),
                 outvoted);
}

}  // namespace lockstep
