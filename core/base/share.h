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
  // The batch is cut first, and ranks share out whole micro-batches, which are therefore the same
  // on any number of ranks. Otherwise they share out the samples, as evenly as can be.
  bool fixed_micro_batches = false;

  Range Samples(int64_t batch_size) const;
  int64_t CountMicroBatches(int64_t batch_size) const;
  // As offsets into the batch. All but the last are full.
  Range MicroBatch(int64_t batch_size, int64_t index) const;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_SHARE_H_
