#ifndef LOCKSTEP_LAUNCHER_WORKER_STRAGGLER_DETECTOR_H_
#define LOCKSTEP_LAUNCHER_WORKER_STRAGGLER_DETECTOR_H_

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "core/reduce/ballot.h"
#include "launcher/protocol/events.h"

namespace lockstep {

// Compares how long this rank works in each step, rather than waits, with the other ranks. The
// times travel in the next step's ballot, so `own` and `sum` below are about the step before it.
class StragglerDetector {
 public:
  // Times from one group are not compared with those from another.
  void StartGroup();

  void RecordWork(absl::Duration time, int64_t samples);
  // Adds the latest step's work to this rank's votes.
  void AddWork(Votes& votes) const;

  // Gives a message, at most once in a worker's life, when this rank has kept the others waiting
  // for many steps in a row.
  std::optional<std::string> CheckSlow(const Votes& own, const Votes& sum, int ranks);

  // A collective call. Once the ranks have worked for a second on average, it gathers their times
  // and gives the same report on all. They need no message to agree on when, as ballots give them
  // the same total. A wrong sum is a bad_reduction fault.
  absl::StatusOr<std::optional<PaceReport>> Tally(int64_t step, const Votes& own, const Votes& sum,
                                                  Communicator& communicator);

 private:
  // The steps since the last report.
  struct Window {
    int64_t steps = 0;
    int64_t own_microseconds = 0;
    int64_t total_microseconds = 0;
  };

  Votes last_work_;
  Window window_;
  int slow_steps_in_a_row_ = 0;
  bool has_warned_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_STRAGGLER_DETECTOR_H_
