#include "core/base/share.h"

#include <algorithm>

namespace lockstep {

Range Share::Samples(int64_t batch_size) const {
  const int64_t unit = reproducible || fixed_micro_batches ? micro_batch_size : 1;
  const Range units = EvenShare(DivideRoundingUp(batch_size, unit), ranks, rank);
  return {std::min(units.begin * unit, batch_size), std::min(units.end * unit, batch_size)};
}

int64_t Share::CountMicroBatches(int64_t batch_size) const {
  return DivideRoundingUp(Samples(batch_size).size(), micro_batch_size);
}

Range Share::MicroBatch(int64_t batch_size, int64_t index) const {
  const Range mine = Samples(batch_size);
  const int64_t begin = mine.begin + index * micro_batch_size;
  return {begin, std::min(begin + micro_batch_size, mine.end)};
}

}  // namespace lockstep
