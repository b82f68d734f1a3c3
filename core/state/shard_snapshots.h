// How shards get into a machine's snapshot, and out of it. Saver does the same for the mirrored
// part.

#ifndef LOCKSTEP_CORE_STATE_SHARD_SNAPSHOTS_H_
#define LOCKSTEP_CORE_STATE_SHARD_SNAPSHOTS_H_

#include <vector>

#include "core/state/sharded_state.h"
#include "core/state/snapshot_memory.h"

namespace lockstep {

// What one rank holds before a snapshot.
struct ShardHolding {
  ShardChecksums shards;
  uint64_t memory = 0;  // The id of its machine's snapshot.
};

// Reads this rank's shards.
absl::StatusOr<ShardChecksums> ChecksumShards(ShardedState& state);

// What a machine's snapshot is to hold, and which of that one of its ranks copies.
struct ShardCopies {
  ShardChecksums of_machine;
  std::vector<int> own;
};
// `holdings` has every rank's. It gives a replica_mismatch fault if the owners of a shard differ.
absl::StatusOr<ShardCopies> PlanShardCopies(std::span<const ShardHolding> holdings, int rank);

// Copies `shards` into the snapshot. `pinned` gets what keeps their places quick to copy to, unless
// it has that already.
absl::Status CopyShards(ShardSet& set, std::span<const int> shards, const SnapshotMemory& memory,
                        Device& device, Stream& stream, std::vector<Buffer>& pinned);

// Reads the snapshot's shards, and removes from `label` those that do not match it.
void DropDamagedShards(const SnapshotMemory& memory, const StateLayout& layout,
                       ShardChecksums& label);

// The set refers to the snapshot's own memory.
std::shared_ptr<ShardSet> ShardsInSnapshot(const SnapshotMemory& memory, const StateLayout& layout,
                                           const ShardChecksums& label);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SHARD_SNAPSHOTS_H_
