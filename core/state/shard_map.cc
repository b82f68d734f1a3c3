#include "core/state/shard_map.h"

#include <algorithm>
#include <numeric>

#include "core/reduce/sum_check.h"

namespace lockstep {

// Each cut makes up for the rounding of those in earlier buckets, so no shard is off by more than
// about one piece.
ShardMap::ShardMap(const StateLayout& layout, int count)
    : layout_(&layout), count_(count), array_bytes_(count) {
  constexpr int64_t kPieceBytes = kPieceElements * sizeof(float);
  std::vector<std::vector<int64_t>> borders(layout.buckets().size());
  for (const int variable : layout.trained()) {
    const Range bytes = layout.InArray(variable);
    for (int64_t at = bytes.begin; at < bytes.end; at += kPieceBytes)
      borders[layout.BucketOf(variable)].push_back(at);
  }
  int64_t start = 0;
  for (size_t bucket = 0; bucket < borders.size(); ++bucket) {
    const int64_t end =
        start + (bucket == 0 ? 0 : static_cast<int64_t>(layout.buckets()[bucket].bytes()));
    std::vector<int64_t>& allowed = borders[bucket];
    allowed.push_back(end);
    int64_t dealt = 0;  // To the shards so far, including this bucket's slices.
    for (int shard = 0; shard < count; ++shard) {
      dealt += static_cast<int64_t>(array_bytes_[shard]);
      const int64_t ideal = std::clamp(start + end * (shard + 1) / count - dealt, start, end);
      auto cut = std::ranges::lower_bound(allowed, ideal);
      if (*cut > ideal && ideal - *std::prev(cut) < *cut - ideal) --cut;
      starts_.push_back(start);
      offsets_.push_back(array_bytes_[shard]);
      array_bytes_[shard] += *cut - start;
      dealt += *cut - start;
      start = *cut;
    }
    CHECK_EQ(start, end);
  }
  starts_.push_back(start);
}

size_t ShardMap::MostBytesOfRank() const {
  std::vector<size_t> sizes = array_bytes_;
  std::ranges::sort(sizes, std::greater<>());
  return layout_->num_arrays() * std::reduce(sizes.begin(), sizes.begin() + std::min(count_, 2));
}

Range ShardMap::SliceInArray(int bucket, int shard) const {
  return {starts_[IndexOf(bucket, shard)], starts_[IndexOf(bucket, shard) + 1]};
}

Range ShardMap::SliceInBucket(int bucket, int shard) const {
  const int64_t start = starts_[IndexOf(bucket, 0)];
  const Range slice = SliceInArray(bucket, shard);
  return {slice.begin - start, slice.end - start};
}

std::vector<ShardMap::Extent> ShardMap::Cut(size_t offset, size_t bytes) const {
  std::vector<Extent> extents;
  while (bytes > 0) {
    const size_t array = (offset - layout_->ArrayOffset(0)) / layout_->trained_bytes();
    const auto at = static_cast<int64_t>(offset - layout_->ArrayOffset(static_cast<int>(array)));
    const size_t slice = std::ranges::upper_bound(starts_, at) - starts_.begin() - 1;
    const int shard = static_cast<int>(slice % count_);
    const size_t size = std::min<size_t>(bytes, starts_[slice + 1] - at);
    extents.push_back(
        {shard, offset, array * ArrayBytes(shard) + offsets_[slice] + (at - starts_[slice]), size});
    offset += size;
    bytes -= size;
  }
  return extents;
}

}  // namespace lockstep
