// What to do when ranks are lost or run out of memory, although the job fitted when it began.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_MEMORY_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_MEMORY_H_

#include "core/train/memory_estimate.h"

namespace lockstep {

// Returns the smallest micro-batch that the model can train on.
int64_t SmallestMicroBatch(const JobPlan& plan);

// Returns how micro-batches of `size` would change the job's result, in words that can follow
// "changes the result, as". It is empty if they would not.
std::string EffectOfMicroBatches(const JobPlan& plan, int64_t size);

// Returns the fewest ranks with which the job can go on after a loss. That is 1, unless the
// survivors must each compute a larger share at once, or hold larger shards.
int FewestRanksThatFit(const JobPlan& plan, MemoryEstimate memory, MemoryRoom room,
                       bool is_sharded);

// Returns the fewest shards into which the state may be cut while this machine keeps all its ranks.
int FewestShardsThatFit(const JobPlan& plan, const MemoryEstimate& memory, const MemoryRoom& room);

// Returns advice for a machine that has run out of memory.
std::string HowToNeedLessMemory(const JobPlan& plan, const MemoryEstimate& memory);

// Adds advice to a lack of device memory. Other errors pass.
absl::Status AdviseOnMemory(const JobPlan& plan, std::string_view device_kind,
                            const absl::Status& error);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_MEMORY_H_
