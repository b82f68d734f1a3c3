#ifndef LOCKSTEP_CORE_BASE_SHARE_H_
#define LOCKSTEP_CORE_BASE_SHARE_H_

#include <cstdint>

#include "core/base/arithmetic.h"

namespace lockstep {

// One rank's contiguous part of every batch, cut into micro-batches. It may be empty.
struct Share {
  int rank = 0;
  int ranks = 1;
  int64_t micro_batch_size = 1;
  // If either of these is true, the batch is cut into micro-batches first and the ranks divide
  // those, so the micro-batches are the same on any number of ranks. Otherwise the ranks divide the
  // samples as evenly as possible.
  bool reproducible = false;  // The order in which micro-batches are added is fixed too.
  bool fixed_micro_batches = false;

  Range Samples(int64_t batch_size) const;
  int64_t CountMicroBatches(int64_t batch_size) const;
  // Returns the offsets in the batch of one of this rank's micro-batches. All but the last are
  // full.
  Range MicroBatch(int64_t batch_size, int64_t index) const;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_SHARE_H_
