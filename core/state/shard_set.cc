#include "core/state/shard_set.h"

#include "core/device/checksum.h"

namespace lockstep {

absl::StatusOr<std::shared_ptr<ShardSet>> ShardSet::OnDevice(ShardMap map, std::vector<int> shards,
                                                             Device& device, Stream& stream) {
  auto set = std::make_shared<ShardSet>(std::move(map), std::map<int, InSnapshot>());
  set->shards_ = std::move(shards);
  set->stream_ = &stream;
  const StateLayout& layout = set->map_.layout();
  size_t bytes = 0;
  for (const int shard : set->shards_) bytes += set->map_.Bytes(shard);
  LS_TRY_ASSIGN(set->region_, Region::OnDevice(device, bytes));
  if (bytes > 0) LS_TRY(Zero(stream, set->region_));
  LS_TRY_ASSIGN(set->results_, Region::Pinned(device, set->shards_.size() * sizeof(uint64_t)));
  std::vector<ArenaArray> arrays;
  size_t offset = 0;
  for (const int shard : set->shards_) {
    set->data_[shard] = set->region_.data() + offset;
    const size_t size = set->map_.ArrayBytes(shard);
    for (int array = 0; array < layout.num_arrays() && size > 0; ++array, offset += size)
      arrays.push_back({&StateChecksums::optimized, offset, size});
  }
  LS_TRY_ASSIGN(set->checksum_, RunningChecksum::Create(layout, std::move(arrays), device, stream));
  return set;
}

ShardSet::ShardSet(ShardMap map, const std::map<int, InSnapshot>& shards) : map_(std::move(map)) {
  for (const auto& [shard, place] : shards) {
    shards_.push_back(shard);
    data_[shard] = place.data;
    in_snapshot_.push_back(place.checksum);
  }
}

// Queued work may still use the memory that is about to be freed.
ShardSet::~ShardSet() {
  if (stream_ != nullptr) stream_->Synchronize().IgnoreError();
}

absl::StatusOr<std::vector<uint64_t>> ShardSet::Checksums() {
  std::vector<uint64_t> checksums;
  if (!is_on_device()) {
    for (const int shard : shards_) checksums.push_back(Checksum(DataOf(shard), map_.Bytes(shard)));
    return checksums;
  }
  uint64_t* const results = results_.buffer().as<uint64_t>();
  for (Region* region : {&region_, &results_}) LS_TRY(region->BeginUse(*stream_));
  for (size_t i = 0; i < shards_.size(); ++i)
    LS_TRY(stream_->Checksum(DataOf(shards_[i]), map_.Bytes(shards_[i]), results + i));
  for (Region* region : {&region_, &results_}) LS_TRY(region->EndUse(*stream_));
  LS_TRY(results_.AwaitIdle());
  return std::vector(results, results + shards_.size());
}

absl::Status ShardSet::Verify(int rank) {
  if (is_on_device()) return checksum_->Verify(region_, rank);
  LS_TRY_ASSIGN(const std::vector<uint64_t> found, Checksums());
  return found == in_snapshot_ ? absl::OkStatus() : DamageFault("a snapshot", rank);
}

}  // namespace lockstep
