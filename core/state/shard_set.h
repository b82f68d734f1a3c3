#ifndef LOCKSTEP_CORE_STATE_SHARD_SET_H_
#define LOCKSTEP_CORE_STATE_SHARD_SET_H_

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "core/state/running_checksum.h"
#include "core/state/shard_map.h"

namespace lockstep {

// The shards that one rank holds, all from one map. They are on its device, except between a
// roll-back and the next deal, when they are those in its machine's snapshot.
class ShardSet {
 public:
  // The shards start as zeros. The device and the stream must outlive them.
  static absl::StatusOr<std::shared_ptr<ShardSet>> OnDevice(ShardMap map, std::vector<int> shards,
                                                            Device& device, Stream& stream);
  struct InSnapshot {
    char* data;
    uint64_t checksum;
  };
  ShardSet(ShardMap map, const std::map<int, InSnapshot>& shards);
  ~ShardSet();

  const ShardMap& map() const { return map_; }
  const std::vector<int>& shards() const { return shards_; }  // Ascending.
  char* DataOf(int shard) const { return data_.at(shard); }
  bool is_on_device() const { return checksum_ != nullptr; }

  // These three are for shards on the device.
  Region& region() { return region_; }
  size_t OffsetOf(int shard) const { return DataOf(shard) - region_.data(); }
  RunningChecksum& checksum() { return *checksum_; }

  // Reads the shards, and gives the checksum of each (core/device/checksum.h).
  absl::StatusOr<std::vector<uint64_t>> Checksums();
  // Gives a DamageFault if they have changed by themselves.
  absl::Status Verify(int rank);

 private:
  const ShardMap map_;
  std::vector<int> shards_;
  std::map<int, char*> data_;
  std::vector<uint64_t> in_snapshot_;  // The checksums that shards in a snapshot must have.
  Stream* stream_ = nullptr;
  Region region_;
  Region results_;  // Pinned.
  std::unique_ptr<RunningChecksum> checksum_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SHARD_SET_H_
