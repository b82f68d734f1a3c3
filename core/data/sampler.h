// Which samples each step takes, and which rank takes which. A position in the data is just
// (seed, step), so no state belongs to a rank.

#ifndef LOCKSTEP_CORE_DATA_SAMPLER_H_
#define LOCKSTEP_CORE_DATA_SAMPLER_H_

#include <cstdint>
#include <set>

#include "core/base/arithmetic.h"
#include "core/base/share.h"

namespace lockstep {

// The `index`th element of the permutation of [0, size) that `key` selects. It takes no memory.
// Saved runs depend on it, so its results must never change.
int64_t Permute(int64_t index, int64_t size, uint64_t key);

// The keys of the data's other random draws. These too must never change.
enum class DataDraw : uint64_t { kSplit = 1, kMaxSamples = 2, kAugmentation = 3 };
uint64_t KeyFor(uint64_t seed, DataDraw draw);

// How far a run has come through its data.
struct DataPosition {
  int64_t steps = 0;
  int64_t epoch = 1;
  int64_t samples = 0;  // How many samples of that epoch have been taken.
};

struct SamplerOptions {
  int64_t samples = 0;
  int64_t batch_size = 0;
  uint64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;
  // Where a resumed run takes over. The steps before may have had another batch size.
  DataPosition start;
};

// The samples of one step, as positions in an epoch's order. Steps and epochs count from 1.
struct GlobalBatch {
  int64_t epoch;
  Range positions;
};

class Sampler {
 public:
  explicit Sampler(SamplerOptions options) : options_(options) {}

  // Returns 0 if drop_last leaves no batch, and no batch may then be asked for.
  int64_t steps_per_epoch() const;
  GlobalBatch BatchAt(int64_t step) const;  // `step` must come after the options' `start`.
  DataPosition PositionAfter(int64_t step) const;
  int64_t LastStepOf(int64_t epoch) const;
  bool EndsEpoch(int64_t step) const;
  // Every size that a batch can have.
  std::set<int64_t> BatchSizes() const;
  int64_t largest_batch() const { return std::min(options_.batch_size, options_.samples); }
  int64_t SampleAt(int64_t epoch, int64_t position) const;
  uint64_t seed() const { return options_.seed; }

 private:
  int64_t StepsFor(int64_t samples) const;

  SamplerOptions options_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_SAMPLER_H_
