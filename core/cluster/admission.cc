#include "core/cluster/admission.h"

#include <set>
#include <vector>

namespace lockstep {
namespace {

using Facts = std::map<std::string_view, const v1::JoinRequest::Fact*>;

Facts ByKey(const v1::JoinRequest& join_request) {
  Facts facts;
  for (const v1::JoinRequest::Fact& fact : join_request.facts()) facts[fact.key()] = &fact;
  return facts;
}

}  // namespace

absl::Status CheckSameFacts(const v1::JoinRequest& applicant, const v1::JoinRequest& others) {
  const Facts own = ByKey(applicant);
  const Facts theirs = ByKey(others);
  std::vector<std::string> differences;
  const auto differ = [&](std::string_view key, std::string_view here, std::string_view there) {
    differences.push_back(absl::StrCat(key, " is ", here, " on ", applicant.host(), " but ", there,
                                       " on ", others.host()));
  };
  for (const v1::JoinRequest::Fact& fact : applicant.facts()) {
    const v1::JoinRequest::Fact* other =
        theirs.contains(fact.key()) ? theirs.at(fact.key()) : nullptr;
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
  for (const v1::JoinRequest::Fact& fact : others.facts()) {
    if (!fact.value().empty() && !own.contains(fact.key()))
      differ(fact.key(), "not set", fact.file().empty() ? fact.value() : fact.file());
  }
  if (differences.empty()) return absl::OkStatus();
  return Invalid(NameSome(differences, "; "), "; all machines need the same job, data and program");
}

absl::Status CheckSameRun(const v1::JoinRequest& applicant, const std::string& run,
                          const std::string& holder) {
  if (applicant.run().empty() || run.empty() || applicant.run() == run) return absl::OkStatus();
  return Invalid("the run folder on ", applicant.host(), " holds another run than the one on ",
                 holder, "; choose another --output there, or --overwrite");
}

void AdoptFacts(const v1::JoinRequest& applicant, v1::JoinRequest& others) {
  const Facts known = ByKey(applicant);
  for (v1::JoinRequest::Fact& fact : *others.mutable_facts()) {
    if (fact.value().empty() && known.contains(fact.key())) fact = *known.at(fact.key());
  }
}

std::string NameOf(const v1::JoinRequest& machine) {
  return machine.has_task() ? absl::StrCat("task ", machine.task(), " on ", machine.host())
                            : machine.host();
}

std::string DescribeGathering(std::span<const v1::JoinRequest* const> present,
                              const std::map<std::string, v1::JoinRequest>& gone) {
  const v1::JoinRequest& first = *present.front();
  std::multiset<std::string> hosts;
  std::set<int> missing;
  for (int task = 0; first.has_task() && task < first.min_machines(); ++task) missing.insert(task);
  for (const v1::JoinRequest* machine : present) {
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

}  // namespace lockstep
