#include "comm/call_times.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "core/base/text.h"

namespace lockstep::comm {

// The rank that waited least came last.
void CallTimes::Add(std::span<const Spent> by_rank) {
  const auto [last, first] = std::ranges::minmax_element(by_rank, {}, &Spent::waiting);
  awaited_[last - by_rank.begin()] += first->waiting - last->waiting;
  for (const Spent& spent : by_rank) {
    total_.waiting += spent.waiting;
    total_.working += spent.working;
  }
}

std::string CallTimes::Summarize(int64_t calls) const {
  const auto seconds = [](int64_t nanoseconds) { return static_cast<double>(nanoseconds) * 1e-9; };
  const auto latest = std::ranges::max_element(awaited_);
  return absl::StrFormat(
      "in %s, the average rank spent %.2f s waiting for others to call, and %.2f s on transfers "
      "and checks; rank %d kept the others waiting longest, for %.2f s",
      Plural(calls, "collective"), seconds(total_.waiting / std::ssize(awaited_)),
      seconds(total_.working / std::ssize(awaited_)), latest - awaited_.begin(), seconds(*latest));
}

}  // namespace lockstep::comm
