#include "core/train/save_retries.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "core/base/fault.h"

namespace lockstep {
namespace {

constexpr absl::Duration kLongestRetryPause = absl::Seconds(1);
constexpr int kStopTimeoutDivisor = 6;
constexpr int kLastResortFactor = 20;

absl::Duration SaveTimeout() {
  const char* text = std::getenv("LOCKSTEP_SAVE_TIMEOUT");
  double seconds = 0;
  return absl::Seconds(text != nullptr && absl::SimpleAtod(text, &seconds) && seconds > 0 ? seconds
                                                                                          : 30);
}

}  // namespace

SaveStep SaveRetries::Next(const SaveRequest& request) {
  if (request.is_first) {
    folder_.ForgetTrials(run_file::kModel);  // The previous writer may have been lost in a trial.
    error_ = cause_ = absl::OkStatus();
    failing_since_ = next_attempt_ = std::nullopt;
  } else if (error_.ok()) {
    return Succeed();
  }
  const absl::Status held = folder_.CheckIsHeld();
  if (!held.ok()) error_ = held;
  if (error_.ok()) return SaveStep::kWrite;
  if (!folder_.is_on_trial()) cause_ = error_;
  // A fault lies in the state, so no disk would take it.
  const SaveStep step = FaultKindOf(error_).empty() ? Recover(request, held.ok()) : GiveUp();
  if (step == SaveStep::kWrite) error_ = absl::OkStatus();
  return step;
}

SaveStep SaveRetries::Recover(const SaveRequest& request, bool is_held) {
  const absl::Time now = absl::Now();
  const bool is_home = is_held && !folder_.is_on_trial();
  if (is_home && request.is_periodic()) return GiveUp();
  if (is_home && next_attempt_) {
    if (now < *next_attempt_) return SaveStep::kWait;
    next_attempt_.reset();
    return SaveStep::kWrite;
  }
  const bool is_hurried = is_hurried_ || request.occasion != SaveRequest::Occasion::kFinish;
  const absl::Duration timeout = SaveTimeout() / (is_hurried ? kStopTimeoutDivisor : 1);
  if (!failing_since_) {
    failing_since_ = now;
    if (is_home) {
      warn_(absl::StrCat(cause_.message(), "; holding the state and trying again for ",
                         absl::FormatDuration(absl::Trunc(timeout, absl::Milliseconds(1))),
                         ", and then elsewhere"));
    }
  }
  const absl::Duration waited = now - *failing_since_;
  if (!is_home || waited >= timeout) {
    if (folder_.TryElsewhere()) return SaveStep::kWrite;
    const bool was_on_trial = folder_.is_on_trial();
    folder_.GoBack();
    const absl::Duration longest = timeout * (1 + kLastResortFactor);
    if (is_hurried || waited >= longest || !folder_.CheckIsHeld().ok()) return GiveUp();
    error_ = cause_;
    if (was_on_trial) {
      warn_(absl::StrCat("no other folder takes the state either; make room for ",
                         folder_.name().string(), " within ",
                         absl::FormatDuration(absl::Ceil(longest - waited, absl::Seconds(1)))));
    }
  }
  next_attempt_ = now + std::min(kLongestRetryPause, timeout / 4);
  return SaveStep::kWait;
}

SaveStep SaveRetries::Succeed() {
  const bool is_rescue = folder_.is_on_trial();
  folder_.Settle();
  const std::filesystem::path name = folder_.name();
  if (known_name_.empty()) known_name_ = folder_.given_name();
  if (is_rescue) {
    warn_(absl::StrCat(cause_.message(), "; the run is saved in ", name.string(), " instead"));
  } else if (name != known_name_) {
    warn_(absl::StrCat(known_name_.string(), " has been moved to ", name.string(),
                       ", and the run is saved there"));
  } else if (failing_since_) {
    warn_(absl::StrCat("the state has been saved in ", name.string(), " after all"));
  }
  known_name_ = name;
  return SaveStep::kSaved;
}

SaveStep SaveRetries::GiveUp() {
  for (const std::filesystem::path& folder : folder_.ForgetTrials(run_file::kModel))
    warn_(absl::StrCat("the final weights, but no checkpoint, are saved in ", folder.string()));
  return SaveStep::kUnsaved;
}

}  // namespace lockstep
