#include "core/state/snapshot_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <random>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/device/checksum.h"

namespace lockstep {
namespace {

// The header has the first page to itself.
constexpr size_t kPageBytes = 4096;

using LabelBytes = std::array<char, sizeof(SnapshotLabel)>;
static_assert(std::is_trivially_copyable_v<SnapshotLabel>);

uint64_t SealOfLabel(const LabelBytes& label) { return HashBytes({label.data(), label.size()}); }

uint64_t HashOfChecksums(std::span<const uint64_t> checksums) {
  return HashBytes({reinterpret_cast<const char*>(checksums.data()), checksums.size_bytes()});
}

std::string CannotReserve(size_t bytes) {
  return absl::StrCat("cannot reserve ", FormatBytes(bytes), " for the snapshot");
}

absl::Status ResizeSnapshot(const Fd& file, size_t bytes) {
  // Going past the limit would raise SIGXFSZ, which ends a program that does not ignore it.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
    return Invalid(CannotReserve(bytes), ", as shared memory counts as a file; raise `ulimit -f`");
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0)
    return SystemError(CannotReserve(bytes));
  return absl::OkStatus();
}

}  // namespace

struct SnapshotMemory::Header {
  std::atomic<uint64_t> seal;   // The label's hash. It comes first, where Discard finds it.
  std::atomic<uint64_t> saved;  // The seal of the label whose files have been dealt with.
  std::atomic<uint64_t> id;
  LabelBytes label;
};

SnapshotSlice SnapshotSlice::Of(std::span<const uint64_t> checksums, Range pieces) {
  return {pieces, HashOfChecksums(checksums.subspan(pieces.begin, pieces.size()))};
}

absl::StatusOr<SnapshotMemory> SnapshotMemory::In(Fd file, const StateLayout& layout) {
  static_assert(sizeof(Header) <= kPageBytes);
  const size_t padding = layout.is_sharded() ? (1 + kMostShards) * kPageBytes : 0;
  LS_TRY(ResizeSnapshot(file, kPageBytes + layout.bytes() + padding));
  SnapshotMemory memory;
  LS_TRY_ASSIGN(memory.mapping_,
                At("the snapshot", Mapping::Create(file, Mapping::Access::kReadWrite)));
  memory.file_ = std::make_shared<Fd>(std::move(file));
  const size_t bytes = memory.mirrored_bytes_ = layout.mirrored_bytes();
  LS_TRY(memory.Reserve({memory.mapping_->data(), kPageBytes + bytes}));
  // Touches the pages now, so that no save waits for them.
  const volatile char* const arena = memory.arena().data();
  for (size_t offset = 0; offset < bytes; offset += kPageBytes) std::ignore = +arena[offset];
  std::random_device entropy;
  uint64_t unset = 0;
  memory.header().id.compare_exchange_strong(unset,
                                             std::uniform_int_distribution<uint64_t>(1)(entropy));
  return memory;
}

absl::StatusOr<SnapshotMemory> SnapshotMemory::Create(const StateLayout& layout) {
  LS_TRY_ASSIGN(Fd file, CreateMemoryFile("lockstep-snapshot"));
  return In(std::move(file), layout);
}

absl::Status SnapshotMemory::Discard(const Fd& file) {
  const uint64_t seal = 0;
  if (TEMP_FAILURE_RETRY(pwrite(file.get(), &seal, sizeof(seal), 0)) < 0)
    return SystemError("cannot discard the snapshot");
  return absl::OkStatus();
}

SnapshotMemory::Header& SnapshotMemory::header() const {
  return *reinterpret_cast<Header*>(mapping_->data());
}

uint64_t SnapshotMemory::id() const { return header().id; }

std::span<char> SnapshotMemory::arena() const {
  return {mapping_->data() + kPageBytes, mirrored_bytes_};
}

int64_t SnapshotMemory::pieces() const {
  return DivideRoundingUp(std::ssize(arena()), kSnapshotPieceBytes);
}

Range SnapshotMemory::BytesOf(Range pieces) const {
  const auto start = [&](int64_t piece) {
    return std::min<int64_t>(piece * kSnapshotPieceBytes, std::ssize(arena()));
  };
  return {start(pieces.begin), start(pieces.end)};
}

bool SnapshotMemory::Holds(const SnapshotSlice& slice) const {
  std::vector<uint64_t> checksums;
  checksums.reserve(slice.pieces.size());
  for (int64_t piece = slice.pieces.begin; piece < slice.pieces.end; ++piece) {
    const Range bytes = BytesOf({piece, piece + 1});
    checksums.push_back(Checksum(arena().data() + bytes.begin, bytes.size()));
  }
  return HashOfChecksums(checksums) == slice.hash;
}

std::span<char> SnapshotMemory::PlaceOf(const ShardMap& map, int shard) const {
  size_t offset = kPageBytes + AlignUp(mirrored_bytes_, kPageBytes);
  for (int earlier = 0; earlier < shard; ++earlier)
    offset += AlignUp(map.Bytes(earlier), kPageBytes);
  return {mapping_->data() + offset, map.Bytes(shard)};
}

absl::Status SnapshotMemory::Reserve(std::span<char> place) const {
  const off_t offset = place.data() - mapping_->data();
  if (place.empty() ||
      TEMP_FAILURE_RETRY(fallocate(file_->get(), 0, offset, std::ssize(place))) == 0)
    return absl::OkStatus();
  const int error = errno;
  if (error == ENOSPC || error == ENOMEM)
    return absl::ResourceExhaustedError("out of memory: " + CannotReserve(place.size()));
  return absl::ErrnoToStatus(error, CannotReserve(place.size()));
}

void SnapshotMemory::Release(std::span<char> place) const {
  madvise(place.data(), AlignUp(place.size(), kPageBytes), MADV_REMOVE);
}

bool SnapshotMemory::Holds(const ShardMap& map, int shard, const ShardChecksums& expected) const {
  const std::span<char> place = PlaceOf(map, shard);
  return Checksum(place.data(), place.size()) == expected.checksums[shard];
}

void SnapshotMemory::SetLabel(const SnapshotLabel& label) const {
  LabelBytes bytes;
  std::memcpy(bytes.data(), &label, bytes.size());
  header().saved = 0;
  header().label = bytes;
  header().seal = SealOfLabel(bytes);
}

void SnapshotMemory::RemoveLabel() const { header().seal = 0; }

std::optional<SnapshotLabel> SnapshotMemory::label() const {
  const LabelBytes bytes = header().label;
  if (SealOfLabel(bytes) != header().seal) return std::nullopt;
  SnapshotLabel label;
  std::memcpy(&label, bytes.data(), bytes.size());
  return label;
}

void SnapshotMemory::MarkSaved() const { header().saved = header().seal.load(); }

bool SnapshotMemory::is_saved() const { return header().saved == header().seal; }

}  // namespace lockstep
