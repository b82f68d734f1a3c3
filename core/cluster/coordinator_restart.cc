#include "core/cluster/coordinator_restart.h"

#include <algorithm>
#include <set>

#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/cluster/admission.h"

namespace lockstep {

Quorum::Quorum(std::vector<Member> group, int64_t dead_node) : group_(std::move(group)) {
  states_.reserve(group_.size());
  for (const Member& member : group_)
    states_.push_back(member.id.node == dead_node ? State::kDiedWithServer : State::kAbsent);
}

void Quorum::Add(int64_t node, const std::vector<Member>& running) {
  for (size_t rank = 0; rank < group_.size(); ++rank) {
    if (group_[rank].id.node != node) continue;
    const bool runs = std::ranges::count(running, group_[rank].pid, &Member::pid) > 0;
    states_[rank] = runs ? State::kBack : State::kExited;
  }
}

bool Quorum::Includes(int64_t node) const {
  return std::ranges::any_of(group_, [&](const Member& member) { return member.id.node == node; });
}

bool Quorum::is_majority() const {
  const std::vector<int> back = RanksThatAre(State::kBack);
  const std::vector<int> absent = RanksThatAre(State::kAbsent);
  return back.size() > absent.size() || (back.size() == absent.size() && back <= absent);
}

std::string Quorum::DescribeShortfall() const {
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
  for (const int rank : ranks) hosts.insert(group_[rank].id.host);
  return absl::StrCat(hosts.size() > 1 ? "each of " : "", NameSome(hosts), " (", NameRanks(ranks),
                      ")");
}

std::optional<RecalledJob> CoordinatorRestart::Recall(const MachineTable& machines,
                                                      const JobAgreement& agreement,
                                                      int max_machines, bool has_waited) {
  std::vector<const MachineRecord*> rejoined;
  for (const auto& [nonce, machine] : machines) {
    if (machine.has_node()) rejoined.push_back(&machine);
  }
  if (rejoined.empty()) return std::nullopt;
  // The witness is the machine that knows of the latest group.
  const MachineRecord* witness = std::ranges::max(rejoined, {}, [](const MachineRecord* machine) {
    return std::pair(machine->introduction.last_group.generation, machine->latest.round.number);
  });
  const decision::Formed& last = witness->introduction.last_group;
  // If this coordinator got the port of a launcher on the same host, that launcher has died, and
  // its workers with it.
  const ServingMachine& server = witness->introduction.server;
  Quorum quorum(last.members, server.host == server_host_ ? server.node : 0);
  for (const MachineRecord* machine : rejoined) quorum.Add(machine->node, machine->latest.running);
  shortfall_ = quorum.DescribeShortfall();
  bool is_complete = quorum.is_complete();
  bool is_majority = quorum.is_majority();
  // The first group may have formed although none of these machines heard of it.
  if (last.generation == 0) {
    shortfall_ =
        absl::StrCat(rejoined.size(), " of ", agreement.machines, " machines have come back");
    is_complete = std::ssize(rejoined) >= agreement.machines;
    is_majority = 2 * std::ssize(rejoined) > agreement.machines;
  }
  if (!is_complete && !(is_majority && has_waited)) return std::nullopt;

  RecalledJob job = {.round = witness->latest.round, .last_group = last, .loss = quorum.Loss()};
  // The members of the last group keep their places, and other machines get the room that is left.
  std::ranges::sort(rejoined, {}, [&](const MachineRecord* machine) {
    return std::pair(!quorum.Includes(machine->node), machine->node);
  });
  int kept = 0;
  int kept_ranks = 0;
  for (const MachineRecord* machine : rejoined) {
    const int ranks = machine->join_request().ranks;
    const bool is_current = machine->introduction.last_group.generation == last.generation;
    const bool fits = kept < max_machines && kept_ranks + ranks <= agreement.max_ranks;
    if (machine->latest.round.number == job.round.number &&
        (quorum.Includes(machine->node) || (is_current && fits))) {
      ++kept;
      kept_ranks += ranks;
    } else {
      job.dropped.push_back(machine->latest.nonce);
    }
  }
  return job;
}

}  // namespace lockstep
