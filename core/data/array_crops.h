#ifndef LOCKSTEP_CORE_DATA_ARRAY_CROPS_H_
#define LOCKSTEP_CORE_DATA_ARRAY_CROPS_H_

#include "core/data/dataset.h"

namespace lockstep {

// Crops the samples of a column whose last two axes are a whole image, and enlarges each crop to
// that size again. Floats are interpolated bilinearly, and kI32 takes the nearest pixel. Inputs
// that have Levels are rounded to those, so that they read the same as bytes and as floats.
ReadCrop CropsOfArray(std::shared_ptr<const Column> column, Role role);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_ARRAY_CROPS_H_
