#ifndef LOCKSTEP_CORE_DATA_OPEN_AUGMENTATION_H_
#define LOCKSTEP_CORE_DATA_OPEN_AUGMENTATION_H_

#include "core/data/dataset.h"

namespace lockstep {

// Gives normalized training data the augmentation of `spec`. It is refused if some part of a sample
// could not move with the image.
absl::Status AddAugmentation(const DataSpec& spec, Dataset& dataset);

// Refuses an augmentation whose results would break the model's rules.
absl::Status CheckAugmentation(const Dataset& dataset, const ValueRule& inputs,
                               const ValueRule& targets);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_AUGMENTATION_H_
