// Does torchvision's RandomResizedCrop, RandomCrop with padding, and RandomHorizontalFlip, in that
// order. The draws depend only on a DrawPosition, which is that of the sample itself, so an image
// and its targets get the same ones.

#ifndef LOCKSTEP_CORE_DATA_AUGMENT_H_
#define LOCKSTEP_CORE_DATA_AUGMENT_H_

#include "core/data/dataset.h"
#include "core/model/draw_position.h"

namespace lockstep {

// Reads one [C, H, W] input of a data set that has an augmentation, as kF32 or, given the data's
// `levels`, as those. The padding is black.
absl::Status ReadAugmentedInput(const Dataset& dataset, const DrawPosition& position,
                                int64_t sample, const Levels* levels, void* out);

// Whether the data set has an augmentation, and a target for each pixel that must move with it.
bool AugmentsTargets(const Dataset& dataset);
// Reads such a target, as kF32 or kI32. The padding is the ignored target.
absl::Status ReadAugmentedTarget(const Dataset& dataset, const DrawPosition& position,
                                 int64_t sample, DType dtype, void* out);

// RandomResizedCrop's get_params, with the draws that `key` gives.
Box DrawResizedCrop(const ResizedCrop& settings, uint64_t key, int64_t height, int64_t width);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_AUGMENT_H_
