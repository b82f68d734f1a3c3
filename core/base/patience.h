#ifndef LOCKSTEP_CORE_BASE_PATIENCE_H_
#define LOCKSTEP_CORE_BASE_PATIENCE_H_

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/time/time.h"

namespace lockstep {

// Times a wait that polls. A long gap between two polls is taken for a pause of the whole job, as
// by Ctrl-Z or a scheduler, and hardly counts.
class Patience {
 public:
  absl::Duration Elapsed() {
    const auto now = std::chrono::steady_clock::now();
    return elapsed_ +=
           std::min(absl::FromChrono(now - std::exchange(last_, now)), absl::Milliseconds(250));
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  absl::Duration elapsed_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_PATIENCE_H_
