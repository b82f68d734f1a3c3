// Seeded parts of a data set. If the targets look like classes, a part has each class's share to
// within one sample. Every sample is as likely to be taken as any other, and the order is kept.

#ifndef LOCKSTEP_CORE_DATA_OPEN_SUBSETS_H_
#define LOCKSTEP_CORE_DATA_OPEN_SUBSETS_H_

#include <span>

#include "core/data/dataset.h"

namespace lockstep {

enum class Part { kChosen, kRest };

// What a sample was to the runs that made a job's first weights.
enum class Standing : char { kHeldOut, kNew, kTrained };

// The `count` samples that `key` chooses, or all the others. If there are `standings`, held-out
// samples are chosen first, then new ones, and trained ones never. `cache_key` identifies `whole`
// and both lists; see InputFiles::Derive.
//
// `originals`, if given, has the first copy of each sample. Only those are chosen and counted, and
// later copies go with them.
absl::StatusOr<Dataset> TakePart(const Dataset& whole, Part part, int64_t count, uint64_t key,
                                 std::string_view cache_key, InputFiles& files,
                                 std::span<const Standing> standings = {},
                                 std::span<const int64_t> originals = {});

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_SUBSETS_H_
