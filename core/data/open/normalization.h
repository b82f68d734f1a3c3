// Views that fill in or normalize a column's values. They check and hash the values as stored.

#ifndef LOCKSTEP_CORE_DATA_OPEN_NORMALIZATION_H_
#define LOCKSTEP_CORE_DATA_OPEN_NORMALIZATION_H_

#include "core/data/dataset.h"

namespace lockstep {

// In the view, NaN reads as the entry of `fill` for its element.
std::shared_ptr<const Column> FillMissing(std::shared_ptr<const Column> stored, Floats fill);

// Replaces the data set's inputs or targets, and the reader of their crops.
absl::Status Normalize(const Normalization& normalization, Role role, Dataset& dataset);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_NORMALIZATION_H_
