#include "launcher/worker/straggler_detector.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_format.h"
#include "core/base/fault.h"

namespace lockstep {
namespace {

// Sharing a core with another rank, or a hiccup in a very short step, must not count.
constexpr double kSlowFactor = 2;
constexpr double kSlackMilliseconds = 10;
constexpr int kStepsInARow = 10;

constexpr int64_t kMicrosecondsPerSecond = 1'000'000;
constexpr size_t kMostRanksListed = 8;

PaceReport Summarize(int64_t step, int64_t steps, const std::vector<uint64_t>& microseconds) {
  std::vector<double> work;
  work.reserve(microseconds.size());
  for (const uint64_t total : microseconds) {
    const int64_t each = static_cast<int64_t>(total) / steps;  // Whole, for short lines.
    work.push_back(static_cast<double>(each) / kMicrosecondsPerSecond);
  }
  PaceReport report = {
      .step = step, .steps = steps, .slowest_rank = std::ranges::max_element(work) - work.begin()};
  if (work.size() <= kMostRanksListed) report.work = work;
  std::ranges::sort(work);
  report.fastest = work.front();
  report.median = work[(work.size() - 1) / 2];
  report.slowest = work.back();
  return report;
}

}  // namespace

void StragglerDetector::StartGroup() {
  last_work_ = {};
  window_ = {};
}

void StragglerDetector::RecordWork(absl::Duration time, int64_t samples) {
  last_work_ = {.microseconds = absl::ToInt64Microseconds(time), .samples = samples};
}

void StragglerDetector::AddWork(Votes& votes) const {
  votes.microseconds = last_work_.microseconds;
  votes.samples = last_work_.samples;
}

std::optional<std::string> StragglerDetector::CheckSlow(const Votes& own, const Votes& sum,
                                                        int ranks) {
  const auto others_samples = static_cast<double>(sum.samples - own.samples);
  if (has_warned_ || others_samples == 0) return std::nullopt;
  const double mine = static_cast<double>(own.microseconds) / 1000;
  const double theirs =
      static_cast<double>(sum.microseconds - own.microseconds) / 1000 / (ranks - 1);
  const double larger_share =
      std::max(1.0, static_cast<double>(own.samples) * (ranks - 1) / others_samples);
  slow_steps_in_a_row_ = mine > kSlowFactor * theirs * larger_share + kSlackMilliseconds
                             ? slow_steps_in_a_row_ + 1
                             : 0;
  if (slow_steps_in_a_row_ < kStepsInARow) return std::nullopt;
  has_warned_ = true;
  return absl::StrFormat(
      "is slow: it works for %.0f ms of each step and the others for %.0f ms, so they wait for it",
      mine, theirs);
}

absl::StatusOr<std::optional<PaceReport>> StragglerDetector::Tally(int64_t step, const Votes& own,
                                                                   const Votes& sum,
                                                                   Communicator& communicator) {
  if (sum.samples == 0) return std::nullopt;  // Another group made that step.
  ++window_.steps;
  window_.own_microseconds += own.microseconds;
  window_.total_microseconds += sum.microseconds;
  const int ranks = communicator.size();
  if (window_.total_microseconds < ranks * kMicrosecondsPerSecond) return std::nullopt;

  const Window full = std::exchange(window_, {});
  const int rank = communicator.rank();
  std::vector<uint64_t> microseconds(ranks);  // Unsigned, so that garbage cannot overflow.
  microseconds[rank] = full.own_microseconds;
  LS_TRY(communicator.AllReduceHost(microseconds.data(), ranks, DType::kI64));
  if (std::cmp_equal(std::reduce(microseconds.begin(), microseconds.end()),
                     full.total_microseconds)) {
    return Summarize(step, full.steps, microseconds);
  }
  return AsFault(fault::kBadReduction,
                 absl::DataLossError(
                     absl::StrCat("the sum of the ranks' times came out wrong on rank ", rank)),
                 std::array{rank});
}

}  // namespace lockstep
