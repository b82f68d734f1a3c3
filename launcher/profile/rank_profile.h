// What `train --profile` has recorded, on its way from the ranks to the table and the trace.

#ifndef LOCKSTEP_LAUNCHER_PROFILE_RANK_PROFILE_H_
#define LOCKSTEP_LAUNCHER_PROFILE_RANK_PROFILE_H_

#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/base/timeline.h"

namespace lockstep {

struct RankProfile {
  std::string host;
  std::string clock;  // The same for ranks whose times can be compared as they are.
  int64_t first_step = 0;
  Timeline::Recording recording;

  const Timeline::Label& LabelOf(const Timeline::Span& span) const {
    return recording.labels[span.label];
  }
  std::vector<Timeline::Span> SpansOf(Timeline::Kind kind) const;
};

// The same whole steps of every rank, on one clock that starts with them.
struct Profile {
  std::vector<RankProfile> ranks;
  int64_t steps = 0;
  // When the last rank entered each collective. Until then the others only waited.
  std::vector<int64_t> arrivals;
};

// Fails if some rank has recorded no whole step.
absl::StatusOr<Profile> CombineProfiles(std::vector<RankProfile> ranks);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROFILE_RANK_PROFILE_H_
