// Views that fill in or normalize a column's values. They check and hash the values as stored.

#ifndef LOCKSTEP_CORE_DATA_OPEN_NORMALIZATION_H_
#define LOCKSTEP_CORE_DATA_OPEN_NORMALIZATION_H_

#include "core/data/dataset.h"

namespace lockstep {

// In the view, NaN reads as the entry of `fill` for its element.
std::shared_ptr<const Column> FillMissing(std::shared_ptr<const Column> stored, Floats fill);

absl::StatusOr<std::shared_ptr<const Column>> Normalize(std::shared_ptr<const Column> stored,
                                                        const Normalization& normalization,
                                                        Role role);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_NORMALIZATION_H_
