#include "core/cluster/admission.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "core/base/hash.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

// An elastic job leaves room for late machines of this size, even if its first ones are smaller.
constexpr int kRanksOfALateMachine = 8;

using FactsByKey = std::map<std::string_view, const Fact*>;

FactsByKey IndexFacts(const JoinRequest& request) {
  FactsByKey facts;
  for (const Fact& fact : request.facts) facts[fact.key] = &fact;
  return facts;
}

absl::Status CheckSameFacts(const JoinRequest& newcomer, const JoinRequest& others) {
  const FactsByKey own = IndexFacts(newcomer);
  const FactsByKey theirs = IndexFacts(others);
  std::vector<std::string> differences;
  const auto differ = [&](std::string_view key, std::string_view here, std::string_view there) {
    differences.push_back(absl::StrCat(key, " is ", here, " on ", newcomer.host, " but ", there,
                                       " on ", others.host));
  };
  for (const Fact& fact : newcomer.facts) {
    const Fact* other = theirs.contains(fact.key) ? theirs.at(fact.key) : nullptr;
    if (fact.value.empty() ||
        (other != nullptr && (other->value.empty() || other->value == fact.value)))
      continue;
    if (other == nullptr) {
      differ(fact.key, fact.file.empty() ? fact.value : fact.file, "not set");
    } else if (fact.file.empty()) {
      differ(fact.key, fact.value, other->value);
    } else {
      differences.push_back(absl::StrCat(fact.key, ": ", fact.file, " on ", newcomer.host,
                                         " has other contents than ", other->file, " on ",
                                         others.host));
    }
  }
  for (const Fact& fact : others.facts) {
    if (!fact.value.empty() && !own.contains(fact.key))
      differ(fact.key, "not set", fact.file.empty() ? fact.value : fact.file);
  }
  if (differences.empty()) return absl::OkStatus();
  return Invalid(NameSome(differences, "; "), "; all machines need the same job, data and program");
}

absl::Status CheckSameRun(const JoinRequest& newcomer, const std::string& run,
                          const std::string& holder) {
  if (newcomer.run.empty() || run.empty() || newcomer.run == run) return absl::OkStatus();
  return Invalid("the run folder on ", newcomer.host, " holds another run than the one on ", holder,
                 "; choose another --output there, or --overwrite");
}

// Copies the values that `others` could not know.
void FillInFacts(const JoinRequest& newcomer, JoinRequest& others) {
  const FactsByKey known = IndexFacts(newcomer);
  for (Fact& fact : others.facts) {
    if (fact.value.empty() && known.contains(fact.key)) fact = *known.at(fact.key);
  }
}

// "node1", or under a scheduler "task 2 on node1".
std::string NameMachine(const JoinRequest& machine) {
  return machine.task ? absl::StrCat("task ", *machine.task, " on ", machine.host) : machine.host;
}

// The job that a machine belongs to, or 0 if any job will do.
int64_t JobIdOf(const Introduction& machine) {
  return machine.assignment ? machine.assignment->agreement.job_id : machine.join_request.job_id;
}

// A spare machine waits to join a certain job, but has no node number in it.
bool IsSpare(const Introduction& machine) {
  return !machine.assignment && machine.join_request.job_id != 0;
}

// When any machine with a node number was last heard.
Instant LastHeard(const MachineTable& machines) {
  Instant last = -absl::InfiniteDuration();
  for (const auto& [nonce, machine] : machines) {
    if (machine.has_node()) last = std::max(last, machine.heard);
  }
  return last;
}

}  // namespace

Admission::Admission(int64_t first_node, JoinRequest first)
    : rules_(std::move(first)), next_node_(first_node) {}

MembershipOptions Admission::MembershipDefaults() const {
  return {.ranks = 0,
          .min_ranks = agreement_->ranks,
          .heartbeat_timeout = heartbeat_timeout(),
          .min_machines = rules_.is_elastic ? rules_.min_machines : 1};
}

bool Admission::BeginsNextJob(const Introduction& newcomer, const MachineTable& machines,
                              Instant now) const {
  if (!agreement_) return machines.empty() && !IsSpare(newcomer);
  return JobIdOf(newcomer) != agreement_->job_id && now - LastHeard(machines) > heartbeat_timeout();
}

std::string Admission::Delay(uint64_t nonce, const Introduction& newcomer,
                             const MachineTable& machines, bool is_job_ending, Instant now) {
  if (!agreement_ && IsSpare(newcomer)) return "no other machine of this job has come back";
  if (agreement_ && JobIdOf(newcomer) != agreement_->job_id) {
    if (is_job_ending) return "an earlier job is ending";
    const Instant since = delayed_since_.try_emplace(nonce, now).first->second;
    if (LastHeard(machines) <= since) return "an earlier job's machines have fallen silent";
  }
  delayed_since_.erase(nonce);
  return "";
}

absl::Status Admission::Check(const Introduction& newcomer, const MachineTable& machines) {
  absl::Status refusal = CheckFits(newcomer, machines);
  if (!refusal.ok())
    last_refusal_ = absl::StrCat(newcomer.join_request.host, " was refused: ", refusal.message());
  return refusal;
}

absl::Status Admission::CheckFits(const Introduction& newcomer,
                                  const MachineTable& machines) const {
  const JoinRequest& request = newcomer.join_request;
  if (agreement_ && JobIdOf(newcomer) != 0 && JobIdOf(newcomer) != agreement_->job_id)
    return absl::FailedPreconditionError("it now serves another job");
  LS_TRY(CheckSameFacts(request, rules_));
  if (agreement_) LS_TRY(CheckSameRun(request, agreement_->run, agreement_->leader));
  for (const auto& [nonce, machine] : machines)
    LS_TRY(CheckSameRun(request, machine.join_request().run, machine.join_request().host));
  return absl::OkStatus();
}

MachineRecord Admission::Accept(const Introduction& newcomer, Instant now) {
  const int64_t node = newcomer.assignment ? newcomer.assignment->node : 0;
  if (newcomer.assignment && !agreement_) agreement_ = newcomer.assignment->agreement;
  FillInFacts(newcomer.join_request, rules_);
  departed_.erase(NameMachine(newcomer.join_request));
  next_node_ = std::max(next_node_, node + 1);
  last_arrival_ = now;
  return {.introduction = newcomer, .node = node};
}

void Admission::NoteDeparture(const JoinRequest& machine) {
  if (!agreement_) departed_[NameMachine(machine)] = machine;
}

bool Admission::CanStart(const MachineTable& machines, absl::Duration settling_time,
                         Instant now) const {
  if (agreement_ || machines.empty()) return false;
  const int64_t count = std::ssize(machines);
  return count >= rules_.max_machines ||
         (count >= rules_.min_machines && now - last_arrival_ > settling_time);
}

void Admission::Start(MachineTable& machines, const std::function<uint64_t()>& random) {
  std::vector<MachineRecord*> ordered;
  ordered.reserve(machines.size());
  for (auto& [nonce, machine] : machines) ordered.push_back(&machine);
  std::ranges::stable_sort(ordered, {}, [](const MachineRecord* machine) {
    return std::pair(machine->join_request().task.value_or(0), machine->join_request().host);
  });

  const auto progress = [](const MachineRecord* machine) {
    return machine->join_request().progress;
  };
  const MachineRecord* furthest = std::ranges::max(ordered, {}, progress);
  const JoinRequest& leader = furthest->join_request();
  int ranks = 0;
  int largest = kRanksOfALateMachine;
  for (MachineRecord* machine : ordered) {
    machine->node = next_node_++;
    ranks += machine->join_request().ranks;
    largest = std::max(largest, machine->join_request().ranks);
  }
  agreement_ = JobAgreement{.job_id = next_node_++,
                            .leader = leader.host,
                            .starting_point = leader.starting_point,
                            .run = leader.run.empty() ? FormatHash(random()) : leader.run,
                            .machines = static_cast<int>(ordered.size()),
                            .ranks = ranks,
                            .max_ranks = rules_.is_elastic ? rules_.max_machines * largest : ranks};
}

void Admission::AssignIfRoom(MachineRecord& late, const MachineTable& machines) {
  const int64_t job_id = late.join_request().job_id;
  if (job_id != 0 && job_id != agreement_->job_id) return;
  int count = 1;
  int ranks = late.join_request().ranks;
  for (const auto& [nonce, machine] : machines) {
    if (!machine.has_node()) continue;
    ++count;
    ranks += machine.join_request().ranks;
  }
  if (count <= rules_.max_machines && ranks <= agreement_->max_ranks) late.node = next_node_++;
}

std::string Admission::DescribeWait(const MachineTable& machines) const {
  if (!agreement_)
    return DescribeGathering(machines) + (last_refusal_.empty() ? "" : "; " + last_refusal_);
  return absl::StrCat("the job that runs has no room for this machine (at most ",
                      Plural(rules_.max_machines, "machine"), " and ",
                      Plural(agreement_->max_ranks, "rank"), ")");
}

// Says which machines have come, which have left again, and which tasks never came.
std::string Admission::DescribeGathering(const MachineTable& machines) const {
  const JoinRequest& first = machines.begin()->second.join_request();
  std::multiset<std::string> hosts;
  std::set<int> missing;
  for (int task = 0; first.task && task < first.min_machines; ++task) missing.insert(task);
  for (const auto& [nonce, machine] : machines) {
    hosts.insert(machine.join_request().host);
    if (machine.join_request().task) missing.erase(*machine.join_request().task);
  }
  std::set<std::string> left;
  for (const auto& [name, machine] : departed_) {
    left.insert(name);
    if (machine.task) missing.erase(*machine.task);
  }
  const bool has_enough = std::ssize(machines) >= first.min_machines;
  const int wanted = has_enough ? first.max_machines : first.min_machines;
  std::string text =
      absl::StrCat(machines.size(), " of ", has_enough ? "at most " : "", wanted,
                   first.task ? " tasks" : " machines", machines.size() == 1 ? " has" : " have",
                   " joined (", NameSome(hosts), ")");
  if (!missing.empty())
    absl::StrAppend(&text, missing.size() == 1 ? "; task " : "; tasks ", NameSome(missing),
                    missing.size() == 1 ? " is" : " are", " missing");
  if (!left.empty()) absl::StrAppend(&text, "; ", NameSome(left), " came and left again");
  return text;
}

}  // namespace lockstep
