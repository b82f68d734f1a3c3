// The settings that save memory and change no result, and how `auto` chooses among them.

#ifndef LOCKSTEP_CORE_TRAIN_MEMORY_SAVERS_H_
#define LOCKSTEP_CORE_TRAIN_MEMORY_SAVERS_H_

#include <string>
#include <vector>

#include "core/train/job.h"

namespace lockstep {

// Gives `train` with some of `recompute` and `shard` turned on, of those that it leaves open, in
// the order in which to try them. Sharding comes second, as fewer losses of ranks can then be
// survived.
std::vector<TrainSpec> LeanerSpecs(const TrainSpec& train, int ranks);

// Says what `lean` does and `train` does not, in words that can follow "the job".
std::string DescribeSavings(const TrainSpec& train, const TrainSpec& lean);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_MEMORY_SAVERS_H_
