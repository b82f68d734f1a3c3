// Measuring a column's statistics, and reading it through them.

#ifndef LOCKSTEP_CORE_DATA_NORMALIZATION_H_
#define LOCKSTEP_CORE_DATA_NORMALIZATION_H_

#include "core/data/dataset.h"

namespace lockstep {

// A column that decodes is measured on at most this many samples, evenly spaced.
inline constexpr int64_t kMaxDecodedForStatistics = 4096;

// The mean and the population standard deviation, which may be 0, for each entry of axis 1. Values
// that are not finite are left out. The bits are the same on every machine. `recipe` tells the
// column from others; see InputFiles::Derive.
absl::StatusOr<Normalization> Measure(const Column& column, std::string_view recipe,
                                      InputFiles& files);

// These give columns that check, and hash, the stored values.

// NaN reads as the entry of `fill` for its element.
std::shared_ptr<const Column> FillMissing(std::shared_ptr<const Column> stored, Floats fill);

enum class Role { kInputs, kTargets };
absl::StatusOr<std::shared_ptr<const Column>> Normalize(std::shared_ptr<const Column> stored,
                                                        const Normalization& normalization,
                                                        Role role);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_NORMALIZATION_H_
