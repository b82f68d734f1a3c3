// Which samples each step takes, and which rank takes which. A position in the data is just
// (seed, step), so no state belongs to a rank.

#ifndef LOCKSTEP_CORE_DATA_SAMPLER_H_
#define LOCKSTEP_CORE_DATA_SAMPLER_H_

#include <cstdint>

#include "core/base/arithmetic.h"

namespace lockstep {

// The `index`th element of the permutation of [0, size) that `key` selects. It takes no memory.
// Saved runs depend on it, so its results must never change.
int64_t Permute(int64_t index, int64_t size, uint64_t key);

struct SamplerOptions {
  int64_t samples = 0;
  int64_t batch_size = 0;
  uint64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;
};

// The samples of one step, as positions in an epoch's order. Steps and epochs count from 1.
struct GlobalBatch {
  int64_t epoch;
  Range positions;
};

class Sampler {
 public:
  explicit Sampler(SamplerOptions options) : options_(options) {}

  // 0 if drop_last leaves nothing; no batch may then be asked for.
  int64_t steps_per_epoch() const;
  GlobalBatch BatchAt(int64_t step) const;
  int64_t SampleAt(int64_t epoch, int64_t position) const;
  uint64_t seed() const { return options_.seed; }

 private:
  SamplerOptions options_;
};

// One rank's contiguous part of every batch, cut into micro-batches. It may be empty.
struct Share {
  int rank = 0;
  int ranks = 1;
  int64_t micro_batch_size = 1;

  int64_t CountMicroBatches(int64_t batch_size) const;
  // As offsets into the batch. All but the last are full.
  Range MicroBatch(int64_t batch_size, int64_t index) const;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_SAMPLER_H_
