#ifndef LOCKSTEP_CORE_TRAIN_MEMORY_ESTIMATE_H_
#define LOCKSTEP_CORE_TRAIN_MEMORY_ESTIMATE_H_

#include <cstddef>

#include "core/train/job_plan.h"

namespace lockstep {

// What a rank allocates, in bytes, not counting kernels' scratch memory.
struct MemoryEstimate {
  size_t weights = 0;
  size_t gradients = 0;
  size_t optimizer = 0;
  size_t activations = 0;  // With the batches.
  size_t snapshot = 0;     // In host memory, for saves and roll-backs.

  size_t total() const { return weights + gradients + optimizer + activations + snapshot; }
};

MemoryEstimate EstimateMemory(const JobPlan& plan);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_MEMORY_ESTIMATE_H_
