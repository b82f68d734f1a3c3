#ifndef LOCKSTEP_CORE_STATE_SHARD_MAP_H_
#define LOCKSTEP_CORE_STATE_SHARD_MAP_H_

#include <vector>

#include "core/state/state_layout.h"

namespace lockstep {

// Cuts the arrays of a sharded state into shards of nearly equal size.
//
// A shard has one *slice* of each bucket, so that all ranks share the work on every bucket. Slices
// consist of SumCheck's pieces, and some may be empty. In memory a shard has its arrays one after
// another, and each has its slices in order.
class ShardMap {
 public:
  // Bytes that lie together both in the state arena and in a shard.
  struct Extent {
    int shard;
    size_t in_arena;
    size_t in_shard;
    size_t bytes;
  };

  // The layout must outlive it.
  ShardMap(const StateLayout& layout, int count);

  const StateLayout& layout() const { return *layout_; }
  int count() const { return count_; }
  size_t ArrayBytes(int shard) const { return array_bytes_[shard]; }
  size_t Bytes(int shard) const { return layout_->num_arrays() * ArrayBytes(shard); }
  // The most that two shards take together.
  size_t MostBytesOfRank() const;

  // These three give bytes: of each array, of the bucket, and of each of the shard's arrays.
  Range SliceInArray(int bucket, int shard) const;
  Range SliceInBucket(int bucket, int shard) const;
  size_t OffsetInShard(int bucket, int shard) const { return offsets_[IndexOf(bucket, shard)]; }

  // Gives the extents of some bytes of the arena's arrays.
  std::vector<Extent> Cut(size_t offset, size_t bytes) const;

 private:
  size_t IndexOf(int bucket, int shard) const {
    return static_cast<size_t>(bucket) * count_ + shard;
  }

  const StateLayout* layout_;
  int count_;
  // These two have one for each slice, in the arrays' order. `starts_` also has the arrays' end.
  std::vector<int64_t> starts_;
  std::vector<size_t> offsets_;
  std::vector<size_t> array_bytes_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SHARD_MAP_H_
