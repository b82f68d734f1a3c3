#include "core/state/shard_snapshots.h"

#include <algorithm>

#include "core/state/mirrored_variables.h"

namespace lockstep {

absl::StatusOr<ShardChecksums> ChecksumShards(ShardedState& state) {
  LS_TRY_ASSIGN(const std::vector<uint64_t> checksums, state.set().Checksums());
  ShardChecksums own = {state.claim()};
  for (size_t i = 0; i < checksums.size(); ++i)
    own.checksums[state.set().shards()[i]] = checksums[i];
  return own;
}

absl::StatusOr<ShardCopies> PlanShardCopies(std::span<const ShardHolding> holdings, int rank) {
  const ShardClaim& own = holdings[rank].shards.claim;
  ShardCopies copies = {.of_machine = {{own.deal, own.count}}};
  std::vector<int> loads(holdings.size());
  for (int shard = 0; shard < own.count; ++shard) {
    std::vector<std::optional<uint64_t>> checksums(holdings.size());
    std::vector<int> local;
    for (int r = 0; r < std::ssize(holdings); ++r) {
      if (!holdings[r].shards.claim.shards[shard]) continue;
      checksums[r] = holdings[r].shards.checksums[shard];
      if (holdings[r].memory == holdings[rank].memory) local.push_back(r);
    }
    LS_TRY(CheckCopiesAgree(checksums));
    if (local.empty()) continue;
    const int copier = std::ranges::min(local, {}, [&](int r) { return loads[r]; });
    ++loads[copier];
    copies.of_machine.claim.shards.set(shard);
    copies.of_machine.checksums[shard] = *checksums[copier];
    if (copier == rank) copies.own.push_back(shard);
  }
  return copies;
}

absl::Status CopyShards(ShardSet& set, std::span<const int> shards, const SnapshotMemory& memory,
                        Device& device, Stream& stream, std::vector<Buffer>& pinned) {
  if (!set.is_on_device()) return absl::OkStatus();  // They are there already.
  const bool is_first = pinned.empty();
  LS_TRY(set.region().BeginUse(stream));
  for (const int shard : shards) {
    const std::span<char> place = memory.PlaceOf(set.map(), shard);
    if (place.empty()) continue;
    if (is_first) {
      LS_TRY(memory.Reserve(place));
      pinned.push_back(device.Pin(place));
    }
    LS_TRY(stream.Copy(place.data(), set.DataOf(shard), place.size()));
  }
  LS_TRY(set.region().EndUse(stream));
  return set.region().AwaitIdle();
}

void DropDamagedShards(const SnapshotMemory& memory, const StateLayout& layout,
                       ShardChecksums& label) {
  const ShardMap map(layout, static_cast<int>(label.claim.count));
  for (int shard = 0; shard < map.count(); ++shard) {
    if (label.claim.shards[shard] && !memory.Holds(map, shard, label))
      label.claim.shards.reset(shard);
  }
}

std::shared_ptr<ShardSet> ShardsInSnapshot(const SnapshotMemory& memory, const StateLayout& layout,
                                           const ShardChecksums& label) {
  const ShardMap map(layout, static_cast<int>(label.claim.count));
  std::map<int, ShardSet::InSnapshot> shards;
  for (int shard = 0; shard < map.count(); ++shard) {
    if (label.claim.shards[shard])
      shards[shard] = {memory.PlaceOf(map, shard).data(), label.checksums[shard]};
  }
  return std::make_shared<ShardSet>(map, shards);
}

}  // namespace lockstep
