#ifndef LOCKSTEP_CORE_BASE_PAUSABLE_TIMER_H_
#define LOCKSTEP_CORE_BASE_PAUSABLE_TIMER_H_

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/time/time.h"

namespace lockstep {

// A longer gap between two polls means that the process was suspended, as by Ctrl-Z or a scheduler.
inline constexpr absl::Duration kLongestPollGap = absl::Milliseconds(250);

// Times a polling loop, which must call Elapsed at each poll. A suspension of the process counts as
// at most kLongestPollGap, so it does not cause a timeout.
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

// Calls `wait` with short timeouts until it returns true. Returns false once `timeout` has passed,
// not counting suspensions.
template <typename Wait>
bool WaitPausably(absl::Duration timeout, const Wait& wait) {
  for (PausableTimer timer; !wait(std::min(timeout, kLongestPollGap / 2));) {
    if (timer.Elapsed() >= timeout) return false;
  }
  return true;
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_PAUSABLE_TIMER_H_
