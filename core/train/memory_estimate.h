// What a job takes of a machine, from the memory plans of its lowered graphs.

#ifndef LOCKSTEP_CORE_TRAIN_MEMORY_ESTIMATE_H_
#define LOCKSTEP_CORE_TRAIN_MEMORY_ESTIMATE_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/train/job_plan.h"

namespace lockstep {

// In bytes.
struct MemoryEstimate {
  // Each rank has these on its device.
  uint64_t weights = 0;
  uint64_t gradients = 0;
  uint64_t optimizer = 0;
  uint64_t shards = 0;  // Of the optimizer's state and the float32 weights, on the fullest rank.
  uint64_t activations = 0;
  uint64_t scratch = 0;
  uint64_t batches = 0;
  // Each rank has this on its device, but those that compute in host memory share one copy.
  uint64_t frozen = 0;
  // Each rank has these in host memory.
  uint64_t buffers = 0;  // For batches on their way to the device, and for collectives.
  uint64_t process = 0;
  // A machine has these once, in host memory.
  uint64_t snapshot = 0;  // Of the whole state.
  uint64_t launcher = 0;
  uint64_t data = 0;  // Only what the system cannot read from a disk again.

  // While shards are dealt again, a rank holds the old and the new ones, and nothing that a step
  // needs.
  uint64_t RoomToDeal() const;
  uint64_t ForStep() const {
    return weights + gradients + optimizer + activations + scratch + batches;
  }
  uint64_t OnDevice() const { return frozen + shards + std::max(RoomToDeal(), ForStep()); }
  // These three are for a machine with `ranks` ranks.
  uint64_t SnapshotOf(int ranks) const {
    return shards > 0 ? std::min(snapshot, ranks * shards) : snapshot;
  }
  uint64_t BesideDevices(int ranks) const {
    return ranks * (buffers + process) + SnapshotOf(ranks) + launcher + data;
  }
  uint64_t OnCpus(int ranks) const {
    return ranks * (OnDevice() - frozen) + frozen + BesideDevices(ranks);
  }
};

// Leaves `process`, `launcher` and `data` at 0. With a `device` of that kind, it prepares every
// kernel there to learn `scratch`, which otherwise stays 0 too.
MemoryEstimate EstimateMemory(const JobPlan& plan, std::string_view device_kind,
                              Device* device = nullptr);

// Changes the state's part of an estimate to what it takes if `layout` is cut into `count` shards.
MemoryEstimate WithShards(MemoryEstimate memory, const StateLayout& layout, int count);

// The memory that the ranks of one machine may take.
struct MemoryRoom {
  struct Shortage {
    std::optional<size_t> device;  // Empty for host memory.
    int ranks;                     // That take their memory from there.
    uint64_t needed;
    uint64_t available;
  };

  // Leaves a part of each device's memory to its driver.
  static MemoryRoom OfThisMachine(const Inventory& inventory, int ranks);
  static constexpr uint64_t kDriverBytes = uint64_t{2} << 30;

  // Finds a memory of which the job would need more than `share`.
  std::optional<Shortage> FindShortage(const MemoryEstimate& memory, double share = 1) const;

  int ranks = 1;
  uint64_t host = 0;
  std::vector<uint64_t> devices;  // Empty if the ranks compute in host memory.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_MEMORY_ESTIMATE_H_
