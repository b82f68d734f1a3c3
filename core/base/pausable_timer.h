#ifndef LOCKSTEP_CORE_BASE_PAUSABLE_TIMER_H_
#define LOCKSTEP_CORE_BASE_PAUSABLE_TIMER_H_

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/time/time.h"

namespace lockstep {

// A longer gap between two polls is taken for a pause of the process, as by Ctrl-Z or a scheduler.
inline constexpr absl::Duration kLongestPollGap = absl::Milliseconds(250);

// Times a wait that polls. A pause hardly counts.
class PausableTimer {
 public:
  absl::Duration Elapsed() {
    const auto now = std::chrono::steady_clock::now();
    elapsed_ += std::min(absl::FromChrono(now - std::exchange(last_, now)), kLongestPollGap);
    return elapsed_;
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  absl::Duration elapsed_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_PAUSABLE_TIMER_H_
