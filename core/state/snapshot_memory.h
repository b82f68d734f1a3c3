#ifndef LOCKSTEP_CORE_STATE_SNAPSHOT_MEMORY_H_
#define LOCKSTEP_CORE_STATE_SNAPSHOT_MEMORY_H_

#include <array>
#include <memory>
#include <optional>
#include <span>

#include "core/base/arithmetic.h"
#include "core/base/file.h"
#include "core/state/shard_deal.h"
#include "core/state/shard_map.h"
#include "core/state/state_versions.h"

namespace lockstep {

// The files to make from one snapshot.
struct SaveOrder {
  RunPosition position;
  bool checkpoint = false;
  bool best = false;
  bool model = false;
  bool is_last = false;  // The ranks end after it, and so the state is lost unless it is saved.

  bool has_files() const { return checkpoint || best || model; }
};

// A state is compared, copied and checked in pieces of this size. Only the last may be shorter.
inline constexpr size_t kSnapshotPieceBytes = 4 << 20;

// Consecutive pieces of a state, and the hash of their checksums (core/device/checksum.h).
struct SnapshotSlice {
  Range pieces;
  uint64_t hash = 0;

  // `checksums` has one for each piece of the whole state.
  static SnapshotSlice Of(std::span<const uint64_t> checksums, Range pieces);
};

// Some shards, and the checksum of each by its number.
struct ShardChecksums {
  ShardClaim claim;
  std::array<uint64_t, kMostShards> checksums = {};
};

// Says what a snapshot is meant to hold.
struct SnapshotLabel {
  SaveOrder order;
  SnapshotSlice whole;  // Of the mirrored part.
  ShardChecksums shards;
};

// The one copy of the state that a machine's ranks share, in a memory file that may outlive them.
// It has no lock, and no flag that says it is valid: it counts only while its bytes match its
// label. So it takes one check to find an unfinished copy, a flipped bit and a stray write.
// Of a sharded state, it has the mirrored part and the shards that the machine's ranks own.
//
// Copies of this object share the memory.
class SnapshotMemory {
 public:
  // `file` is a memory file that is empty, or that others use for the same layout. The memory of
  // the mirrored part is taken from the system now, so that no save can run out of it.
  static absl::StatusOr<SnapshotMemory> In(Fd file, const StateLayout& layout);
  // The same in a new file, for ranks that are threads.
  static absl::StatusOr<SnapshotMemory> Create(const StateLayout& layout);
  // As RemoveLabel, for an owner that has not mapped the file.
  static absl::Status Discard(const Fd& file);

  // Equal for ranks that share the memory.
  uint64_t id() const;
  std::span<char> arena() const;  // The mirrored part.
  int64_t pieces() const;
  // Gives the offsets in the arena that those pieces cover.
  Range BytesOf(Range pieces) const;
  // Reads the slice, and gives whether it has its hash.
  bool Holds(const SnapshotSlice& slice) const;

  // Every shard has a place, which starts at a page. It takes memory only from Reserve until
  // Release.
  std::span<char> PlaceOf(const ShardMap& map, int shard) const;
  absl::Status Reserve(std::span<char> place) const;
  void Release(std::span<char> place) const;
  bool Holds(const ShardMap& map, int shard, const ShardChecksums& expected) const;

  // Only one rank may set the label, and none may read it meanwhile.
  void SetLabel(const SnapshotLabel& label) const;
  void RemoveLabel() const;
  // Gives nothing if there is no label, or it is damaged. It does not read the arena.
  std::optional<SnapshotLabel> label() const;

  // Whether the label's files have been dealt with.
  void MarkSaved() const;
  bool is_saved() const;

 private:
  struct Header;

  Header& header() const;

  std::shared_ptr<Fd> file_;
  std::shared_ptr<Mapping> mapping_;
  size_t mirrored_bytes_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SNAPSHOT_MEMORY_H_
