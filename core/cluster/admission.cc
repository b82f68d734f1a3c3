#include "core/cluster/admission.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

using Fact = v1::Application::Fact;
using Facts = std::map<std::string_view, const Fact*>;

constexpr size_t kMostNamed = 8;

Facts ByKey(const v1::Application& application) {
  Facts facts;
  for (const Fact& fact : application.facts()) facts[fact.key()] = &fact;
  return facts;
}

template <typename List>
std::string NameSome(const List& list, std::string_view separator = ", ") {
  const size_t named = std::min(list.size(), kMostNamed);
  return absl::StrJoin(list.begin(), std::next(list.begin(), named), separator) +
         (named < list.size() ? absl::StrCat(" and ", list.size() - named, " more") : "");
}

}  // namespace

absl::Status CheckSameFacts(const v1::Application& applicant, const v1::Application& others) {
  const Facts own = ByKey(applicant);
  const Facts theirs = ByKey(others);
  std::vector<std::string> differences;
  const auto differ = [&](std::string_view key, std::string_view here, std::string_view there) {
    differences.push_back(absl::StrCat(key, " is ", here, " on ", applicant.host(), " but ", there,
                                       " on ", others.host()));
  };
  for (const Fact& fact : applicant.facts()) {
    const Fact* other = theirs.contains(fact.key()) ? theirs.at(fact.key()) : nullptr;
    if (fact.value().empty() ||
        (other != nullptr && (other->value().empty() || other->value() == fact.value())))
      continue;
    if (other == nullptr) {
      differ(fact.key(), fact.file().empty() ? fact.value() : fact.file(), "not set");
    } else if (fact.file().empty()) {
      differ(fact.key(), fact.value(), other->value());
    } else {
      differences.push_back(absl::StrCat(fact.key(), ": ", fact.file(), " on ", applicant.host(),
                                         " has other contents than ", other->file(), " on ",
                                         others.host()));
    }
  }
  for (const Fact& fact : others.facts()) {
    if (!fact.value().empty() && !own.contains(fact.key()))
      differ(fact.key(), "not set", fact.file().empty() ? fact.value() : fact.file());
  }
  if (differences.empty()) return absl::OkStatus();
  return Invalid(NameSome(differences, "; "), "; all machines need the same job, data and program");
}

absl::Status CheckSameRun(const v1::Application& applicant, const std::string& run,
                          const std::string& holder) {
  if (applicant.run().empty() || run.empty() || applicant.run() == run) return absl::OkStatus();
  return Invalid("the run folder on ", applicant.host(), " holds another run than the one on ",
                 holder, "; choose another --output there, or --overwrite");
}

void AdoptFacts(const v1::Application& applicant, v1::Application& others) {
  const Facts known = ByKey(applicant);
  for (Fact& fact : *others.mutable_facts()) {
    if (fact.value().empty() && known.contains(fact.key())) fact = *known.at(fact.key());
  }
}

std::string NameOf(const v1::Application& machine) {
  return machine.has_task() ? absl::StrCat("task ", machine.task(), " on ", machine.host())
                            : machine.host();
}

std::string DescribeGathering(std::span<const v1::Application* const> present,
                              const std::map<std::string, v1::Application>& gone) {
  const v1::Application& first = *present.front();
  std::multiset<std::string> hosts;
  std::set<int> missing;
  for (int task = 0; first.has_task() && task < first.min_machines(); ++task) missing.insert(task);
  for (const v1::Application* machine : present) {
    hosts.insert(machine->host());
    if (machine->has_task()) missing.erase(machine->task());
  }
  std::set<std::string> left;
  for (const auto& [name, machine] : gone) {
    left.insert(name);
    if (machine.has_task()) missing.erase(machine.task());
  }
  const bool has_enough = std::ssize(present) >= first.min_machines();
  const int wanted = has_enough ? first.max_machines() : first.min_machines();
  std::string text =
      absl::StrCat(present.size(), " of ", has_enough ? "at most " : "", wanted,
                   first.has_task() ? " tasks" : " machines",
                   present.size() == 1 ? " has" : " have", " joined (", NameSome(hosts), ")");
  if (!missing.empty())
    absl::StrAppend(&text, missing.size() == 1 ? "; task " : "; tasks ", NameSome(missing),
                    missing.size() == 1 ? " is" : " are", " missing");
  if (!left.empty()) absl::StrAppend(&text, "; ", NameSome(left), " came and left again");
  return text;
}

Headcount::Headcount(const v1::Group& group, int64_t dead_node) : group_(group) {
  for (const v1::Worker& member : group.members())
    states_.push_back(member.node() == dead_node ? State::kDiedWithServer : State::kAbsent);
}

void Headcount::Add(int64_t node, const v1::AttendRequest& said) {
  for (int rank = 0; rank < group_.members_size(); ++rank) {
    const v1::Worker& member = group_.members(rank);
    if (member.node() != node) continue;
    const auto is_it = [&](const v1::Worker& worker) { return worker.pid() == member.pid(); };
    states_[rank] = std::ranges::any_of(said.running(), is_it) ? State::kBack : State::kExited;
  }
}

bool Headcount::Includes(int64_t node) const {
  return std::ranges::count(group_.members(), node, &v1::Worker::node) > 0;
}

bool Headcount::is_majority() const {
  const std::vector<int> back = RanksThatAre(State::kBack);
  const std::vector<int> absent = RanksThatAre(State::kAbsent);
  return back.size() > absent.size() || (back.size() == absent.size() && back <= absent);
}

std::string Headcount::Describe() const {
  return absl::StrCat(Name(RanksThatAre(State::kAbsent)), " of the last group has not come back",
                      is_majority() ? "" : ", without which the rest are too few to go on");
}

std::optional<Failure> Headcount::Loss() const {
  std::vector<int> ranks = RanksThatAre(State::kDiedWithServer);
  for (const int rank : RanksThatAre(State::kAbsent)) ranks.push_back(rank);
  if (ranks.empty()) return std::nullopt;
  std::ranges::sort(ranks);
  return Failure{fault::kRankLost, ranks, 0,
                 absl::UnavailableError(Name(ranks) + " was lost while the coordinator was away")};
}

std::vector<int> Headcount::RanksThatAre(State state) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(states_); ++rank) {
    if (states_[rank] == state) ranks.push_back(rank);
  }
  return ranks;
}

std::string Headcount::Name(const std::vector<int>& ranks) const {
  std::set<std::string> hosts;
  for (const int rank : ranks) hosts.insert(group_.members(rank).host());
  return absl::StrCat(hosts.size() > 1 ? "each of " : "", NameSome(hosts), " (", NameRanks(ranks),
                      ")");
}

}  // namespace lockstep
