#ifndef LOCKSTEP_LAUNCHER_WORKER_RANK_TIMES_H_
#define LOCKSTEP_LAUNCHER_WORKER_RANK_TIMES_H_

#include <optional>

#include "core/reduce/ballot.h"
#include "launcher/protocol/events.h"

namespace lockstep {

// Adds up how long this rank works, and compares that with the others once they have worked for a
// second on average. Ballots give all ranks the same total, so they need no word to agree on when.
// It lasts for one group.
class RankTimes {
 public:
  // A collective call, with this rank's votes on `step` and their sum. It communicates only when
  // it gives a report, which is the same on all ranks. A wrong sum is a bad_reduction fault.
  absl::StatusOr<std::optional<PaceReport>> Add(int64_t step, const Votes& own, const Votes& sum,
                                                Communicator& communicator);

 private:
  int64_t steps_ = 0;
  int64_t own_microseconds_ = 0;
  int64_t total_microseconds_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_RANK_TIMES_H_
