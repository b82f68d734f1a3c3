#ifndef LOCKSTEP_LAUNCHER_WORKER_STRAGGLER_DETECTOR_H_
#define LOCKSTEP_LAUNCHER_WORKER_STRAGGLER_DETECTOR_H_

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "core/reduce/ballot.h"

namespace lockstep {

// Notices that this rank keeps the others waiting, step after step.
class StragglerDetector {
 public:
  // Takes this rank's votes in a ballot and their sum. Once, it gives the words for a slow rank.
  std::optional<std::string> Judge(const Votes& own, const Votes& sum, int ranks);

 private:
  int slow_steps_ = 0;  // In a row.
  bool has_told_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_STRAGGLER_DETECTOR_H_
