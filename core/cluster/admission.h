// Whether machines belong together, and the words for it. Only for this folder's sources.

#ifndef LOCKSTEP_CORE_CLUSTER_ADMISSION_H_
#define LOCKSTEP_CORE_CLUSTER_ADMISSION_H_

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "core/cluster/member.h"
#include "proto/coordinator.pb.h"

namespace lockstep {

// An elastic job leaves room for late machines of this size, if its first ones are smaller.
inline constexpr int kRanksOfALateMachine = 8;

// Both are INVALID_ARGUMENT, and name what differs.
absl::Status CheckSameFacts(const v1::Application& applicant, const v1::Application& others);
absl::Status CheckSameRun(const v1::Application& applicant, const std::string& run,
                          const std::string& holder);

// Fills in the values that `others` could not know.
void AdoptFacts(const v1::Application& applicant, v1::Application& others);

// "node1", or under a scheduler "task 2 on node1".
std::string NameOf(const v1::Application& machine);

// Who has come, who has gone again, and who never came.
std::string DescribeGathering(std::span<const v1::Application* const> present,
                              const std::map<std::string, v1::Application>& gone);

// How much of a job's last group is back at a coordinator that has restarted. Two coordinators
// cannot both have most of it.
class Headcount {
 public:
  // The workers of `dead_node` are known to have exited.
  Headcount(const v1::Group& group, int64_t dead_node);

  void Add(int64_t node, const v1::AttendRequest& said);

  bool Includes(int64_t node) const;
  bool is_complete() const { return RanksThatAre(State::kAbsent).empty(); }
  // Of those not known to have exited. A tie goes to the side of the lowest rank.
  bool is_majority() const;
  std::string Describe() const;
  // Of the ranks that no machine has told of.
  std::optional<Failure> Loss() const;

 private:
  enum class State { kAbsent, kBack, kExited, kDiedWithServer };

  std::vector<int> RanksThatAre(State state) const;
  std::string Name(const std::vector<int>& ranks) const;

  const v1::Group& group_;
  std::vector<State> states_;  // By rank.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ADMISSION_H_
