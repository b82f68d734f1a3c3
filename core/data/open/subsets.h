// Seeded parts of a data set. If the targets look like classes, a part has each class's share to
// within one sample. Every sample is as likely to be taken as any other, and the order is kept.

#ifndef LOCKSTEP_CORE_DATA_OPEN_SUBSETS_H_
#define LOCKSTEP_CORE_DATA_OPEN_SUBSETS_H_

#include "core/data/dataset.h"

namespace lockstep {

enum class Part { kChosen, kRest };

// The `count` samples that `key` chooses, or all the others. `cache_key` identifies `whole`;
// see InputFiles::Derive.
absl::StatusOr<Dataset> TakePart(const Dataset& whole, Part part, int64_t count, uint64_t key,
                                 std::string_view cache_key, InputFiles& files);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_SUBSETS_H_
