// Keeps evaluation honest when training goes on from a run's weights: a sample that any run before
// was trained on is never held out. A sample is known by its stored inputs, wherever it lies in the
// data and whatever its target is.

#ifndef LOCKSTEP_CORE_DATA_OPEN_HISTORY_H_
#define LOCKSTEP_CORE_DATA_OPEN_HISTORY_H_

#include <span>
#include <vector>

#include "core/data/data_record.h"
#include "core/data/open/subsets.h"

namespace lockstep {

using EarlierRuns = std::span<const SampleHistory::Run>;

// How a sample is recognized.
enum class SampleKind {
  kValues,        // By its values.
  kWindow,        // The samples are consecutive windows on tokens.
  kConversation,  // By Column::HashSample, which goes by its messages.
  kText,          // Likewise, by the texts of a table's row, whatever length they are cut to.
};

// Says what each sample of `inputs` was to the earlier runs. A window counts as trained on if it
// overlaps one that was, so the stream may have been shifted, or cut to another length.
absl::StatusOr<std::vector<Standing>> FindStandings(const Column& inputs, SampleKind kind,
                                                    EarlierRuns earlier);

// Describes a run that follows the earlier ones. `held_out` is null if it has no split.
absl::StatusOr<SampleHistory::Run> DescribeRun(const Column& trained, const Column* held_out,
                                               SampleKind kind, EarlierRuns earlier);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_OPEN_HISTORY_H_
