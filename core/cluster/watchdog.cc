#include "core/cluster/watchdog.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "core/base/pausable_timer.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

// Ranks that all compute for long are probably in a large step, rather than all stuck at once.
constexpr int kTimeoutsIfAllCompute = 10;

bool IsComputing(const RankStatus& status) {
  return status.waits_in.empty() && (status.phase == "step" || status.phase == "evaluation");
}

}  // namespace

std::string DescribeDoing(const RankStatus& status) {
  if (!status.waits_in.empty()) return "waits in " + status.waits_in;
  return absl::StrCat("is in ", status.phase, status.last_collective.empty() ? "" : ", after ",
                      status.last_collective);
}

std::optional<Failure> Watchdog::Look(std::span<const RankStatus> ranks, Instant now) {
  quiet_ += std::min(now - std::exchange(last_look_, now), kLongestPollGap);
  if (!std::ranges::equal(ranks, seen_)) {
    if (std::ranges::all_of(seen_, IsComputing)) longest_work_ = std::max(longest_work_, quiet_);
    // A rank that reaches the wait late is no progress, so the stall is not announced twice.
    has_told_ &= std::ranges::equal(ranks, seen_, {}, &RankStatus::step, &RankStatus::step);
    seen_.assign(ranks.begin(), ranks.end());
    quiet_ = absl::ZeroDuration();
  }
  absl::Duration limit = timeout_;
  if (std::ranges::all_of(ranks, IsComputing)) {
    limit = std::max((ranks.size() > 1 ? kTimeoutsIfAllCompute : 1) * timeout_,
                     absl::Trunc(2 * longest_work_, absl::Seconds(1)));
  }
  if (has_told_ || quiet_ < limit || ranks.empty()) return std::nullopt;
  has_told_ = true;

  Failure stall = {.kind = fault::kStall};
  std::map<std::string, std::vector<int>> waiting;
  std::map<std::string, std::vector<int>> busy;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const RankStatus& status = ranks[rank];
    (status.waits_in.empty() ? busy : waiting)[DescribeDoing(status)].push_back(rank);
    if (status.waits_in.empty()) stall.ranks.push_back(rank);
    stall.step = std::max(stall.step, status.step);
  }
  const auto list = [](const auto& groups) {
    return absl::StrJoin(groups, " and ", [](std::string* out, const auto& group) {
      const auto& [doing, members] = group;
      absl::StrAppend(out, members.size() > 1 ? "each of " : "", NameRanks(members), " ", doing);
    });
  };
  const std::string link =
      waiting.empty() || busy.empty() ? "" : " for " + NameRanks(stall.ranks) + "; ";
  stall.status = absl::DeadlineExceededError(
      absl::StrCat(AtStep(stall.step), "nothing has moved for ", absl::FormatDuration(limit), ": ",
                   list(waiting), link, list(busy)));
  return stall;
}

}  // namespace lockstep
