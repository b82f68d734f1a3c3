#ifndef LOCKSTEP_CORE_DATA_OPEN_STATISTICS_H_
#define LOCKSTEP_CORE_DATA_OPEN_STATISTICS_H_

#include "core/data/dataset.h"

namespace lockstep {

// A column that decodes is measured on at most this many samples, evenly spaced.
inline constexpr int64_t kMaxDecodedForStatistics = 4096;

// The mean and the population standard deviation, which may be 0, for each entry of axis 1. Values
// that are not finite are left out. The bits are the same on every machine. `cache_key` identifies
// the column; see InputFiles::Derive.
absl::StatusOr<Normalization> Measure(const Column& column, std::string_view cache_key,
                                      InputFiles& files);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_STATISTICS_H_
