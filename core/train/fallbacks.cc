#include "core/train/fallbacks.h"

#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace lockstep {

absl::StatusOr<std::vector<Fallback>> GatherFallbacks(Rendezvous& rendezvous,
                                                      const std::vector<std::string>& own) {
  const std::string lines = absl::StrJoin(std::set(own.begin(), own.end()), "\n");
  LS_TRY_ASSIGN(const std::vector<std::string> all,
                rendezvous.Exchange("fallbacks", lines, kSetupTimeout));
  std::map<std::string_view, std::vector<int>> ranks_of;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (const std::string_view line : absl::StrSplit(all[rank], '\n', absl::SkipEmpty()))
      ranks_of[line].push_back(rank);
  }
  std::vector<Fallback> fallbacks;
  fallbacks.reserve(ranks_of.size());
  for (const auto& [message, ranks] : ranks_of) fallbacks.push_back({std::string(message), ranks});
  return fallbacks;
}

}  // namespace lockstep
