#include "launcher/worker/straggler_detector.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace lockstep {
namespace {

// Sharing a core with another rank, or a hiccup in a very short step, must not count.
constexpr double kSlowFactor = 2;
constexpr double kSlackMilliseconds = 10;
constexpr int kStepsInARow = 10;

}  // namespace

std::optional<std::string> StragglerDetector::Judge(const Votes& own, const Votes& sum, int ranks) {
  const auto others_samples = static_cast<double>(sum.samples - own.samples);
  if (has_told_ || others_samples == 0) return std::nullopt;
  const double mine = static_cast<double>(own.microseconds) / 1000;
  const double theirs =
      static_cast<double>(sum.microseconds - own.microseconds) / 1000 / (ranks - 1);
  const double larger_share =
      std::max(1.0, static_cast<double>(own.samples) * (ranks - 1) / others_samples);
  slow_steps_ =
      mine > kSlowFactor * theirs * larger_share + kSlackMilliseconds ? slow_steps_ + 1 : 0;
  if (slow_steps_ < kStepsInARow) return std::nullopt;
  has_told_ = true;
  return absl::StrFormat(
      "is slow: it works for %.0f ms of each step and the others for %.0f ms, so they wait for it",
      mine, theirs);
}

}  // namespace lockstep
