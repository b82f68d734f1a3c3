#ifndef LOCKSTEP_CORE_DATA_AUGMENT_H_
#define LOCKSTEP_CORE_DATA_AUGMENT_H_

#include "core/data/dataset.h"
#include "core/model/draw_position.h"

namespace lockstep {

// Does torchvision's RandomCrop with black padding, then RandomHorizontalFlip, in place on one
// [C, H, W] input of a data set that has an augmentation. `position` is that of the sample itself.
void Augment(const Dataset& dataset, const DrawPosition& position, float* image);
// The same for the input's Levels.
void Augment(const Dataset& dataset, const DrawPosition& position, uint8_t* image);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_AUGMENT_H_
