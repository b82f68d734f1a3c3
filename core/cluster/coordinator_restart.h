// How a coordinator that has restarted takes over a running job.

#ifndef LOCKSTEP_CORE_CLUSTER_COORDINATOR_RESTART_H_
#define LOCKSTEP_CORE_CLUSTER_COORDINATOR_RESTART_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/cluster/poll.h"

namespace lockstep {

// Counts how much of a job's last group has come back. Two coordinators that reach different
// machines cannot both have a majority of one group.
class Quorum {
 public:
  // The workers of `dead_node` are known to have exited.
  Quorum(std::vector<Member> group, int64_t dead_node);

  // Notes that a machine has come back, and which of its workers still run.
  void Add(int64_t node, const std::vector<Member>& running);

  bool Includes(int64_t node) const;
  bool is_complete() const { return RanksThatAre(State::kAbsent).empty(); }
  // Ranks that are known to have exited do not count. A tie goes to the side of the lowest rank.
  bool is_majority() const;
  std::string DescribeShortfall() const;
  // The loss of the ranks whose machines have not come back, if there are any.
  std::optional<Failure> Loss() const;

 private:
  enum class State { kAbsent, kBack, kExited, kDiedWithServer };

  std::vector<int> RanksThatAre(State state) const;
  std::string Name(const std::vector<int>& ranks) const;

  std::vector<Member> group_;  // By rank, as is `states_`.
  std::vector<State> states_;
};

// The state of a job, as its machines remember it.
struct RecalledJob {
  Round round;  // Its number is 0 if no round has begun.
  decision::Formed last_group;
  std::optional<Failure> loss;
  // The nonces of the machines that the job goes on without. An earlier coordinator dropped them,
  // or they took the place of a member of the last group that has come back.
  std::vector<uint64_t> dropped;
};

// Decides when enough of a job's machines have rejoined for the job to go on.
class CoordinatorRestart {
 public:
  // `server_host` is the host of the launcher that serves this coordinator, if one does.
  explicit CoordinatorRestart(std::string server_host) : server_host_(std::move(server_host)) {}

  // Empty while the job has to wait. It goes on with all of its last group, or with a majority if
  // `has_waited` says that the rest have had their time.
  std::optional<RecalledJob> Recall(const MachineTable& machines, const JobAgreement& agreement,
                                    int max_machines, bool has_waited);

  // Says who was missing at the last call of Recall.
  std::string DescribeWait() const { return "the coordinator has restarted, and " + shortfall_; }

 private:
  std::string server_host_;
  std::string shortfall_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_COORDINATOR_RESTART_H_
