#include "launcher/worker/rank_times.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/base/fault.h"

namespace lockstep {
namespace {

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

absl::StatusOr<std::optional<PaceReport>> RankTimes::Add(int64_t step, const Votes& own,
                                                         const Votes& sum,
                                                         Communicator& communicator) {
  if (sum.samples == 0) return std::nullopt;  // Another group made that step.
  ++steps_;
  own_microseconds_ += own.microseconds;
  total_microseconds_ += sum.microseconds;
  const int ranks = communicator.size();
  if (total_microseconds_ < ranks * kMicrosecondsPerSecond) return std::nullopt;

  const RankTimes full = std::exchange(*this, {});
  const int rank = communicator.rank();
  std::vector<uint64_t> microseconds(ranks);  // Unsigned, so that garbage cannot overflow.
  microseconds[rank] = full.own_microseconds_;
  LS_TRY(communicator.AllReduceHost(microseconds.data(), ranks, DType::kI64));
  if (std::cmp_equal(std::reduce(microseconds.begin(), microseconds.end()),
                     full.total_microseconds_)) {
    return Summarize(step, full.steps_, microseconds);
  }
  return AsFault(fault::kBadReduction,
                 absl::DataLossError(
                     absl::StrCat("the sum of the ranks' times came out wrong on rank ", rank)),
                 std::array{rank});
}

}  // namespace lockstep
