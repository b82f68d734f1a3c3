#include "core/cluster/quorum.h"

#include <algorithm>
#include <set>

#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/cluster/admission.h"

namespace lockstep {

Quorum::Quorum(const v1::Group& group, int64_t dead_node) : group_(group) {
  for (const v1::Worker& member : group.members())
    states_.push_back(member.node() == dead_node ? State::kDiedWithServer : State::kAbsent);
}

void Quorum::Add(int64_t node, const v1::PollRequest& said) {
  for (int rank = 0; rank < group_.members_size(); ++rank) {
    const v1::Worker& member = group_.members(rank);
    if (member.node() != node) continue;
    const auto is_it = [&](const v1::Worker& worker) { return worker.pid() == member.pid(); };
    states_[rank] = std::ranges::any_of(said.running(), is_it) ? State::kBack : State::kExited;
  }
}

bool Quorum::Includes(int64_t node) const {
  return std::ranges::count(group_.members(), node, &v1::Worker::node) > 0;
}

bool Quorum::is_majority() const {
  const std::vector<int> back = RanksThatAre(State::kBack);
  const std::vector<int> absent = RanksThatAre(State::kAbsent);
  return back.size() > absent.size() || (back.size() == absent.size() && back <= absent);
}

std::string Quorum::Describe() const {
  return absl::StrCat(Name(RanksThatAre(State::kAbsent)), " of the last group has not come back",
                      is_majority() ? "" : ", without which the rest are too few to go on");
}

std::optional<Failure> Quorum::Loss() const {
  std::vector<int> ranks = RanksThatAre(State::kDiedWithServer);
  for (const int rank : RanksThatAre(State::kAbsent)) ranks.push_back(rank);
  if (ranks.empty()) return std::nullopt;
  std::ranges::sort(ranks);
  return Failure{fault::kRankLost, ranks, 0,
                 absl::UnavailableError(Name(ranks) + " was lost while the coordinator was away")};
}

std::vector<int> Quorum::RanksThatAre(State state) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(states_); ++rank) {
    if (states_[rank] == state) ranks.push_back(rank);
  }
  return ranks;
}

std::string Quorum::Name(const std::vector<int>& ranks) const {
  std::set<std::string> hosts;
  for (const int rank : ranks) hosts.insert(group_.members(rank).host());
  return absl::StrCat(hosts.size() > 1 ? "each of " : "", NameSome(hosts), " (", NameRanks(ranks),
                      ")");
}

}  // namespace lockstep
