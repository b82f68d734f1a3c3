// Only for this folder's sources.

#ifndef LOCKSTEP_CORE_CLUSTER_QUORUM_H_
#define LOCKSTEP_CORE_CLUSTER_QUORUM_H_

#include <optional>
#include <string>
#include <vector>

#include "core/cluster/member.h"
#include "proto/coordinator.pb.h"

namespace lockstep {

// How much of a job's last group is back at a coordinator that has restarted. Two coordinators
// cannot both have most of it.
class Quorum {
 public:
  // The workers of `dead_node` are known to have exited.
  Quorum(const v1::Group& group, int64_t dead_node);

  void Add(int64_t node, const v1::PollRequest& said);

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

#endif  // LOCKSTEP_CORE_CLUSTER_QUORUM_H_
