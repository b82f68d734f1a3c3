#ifndef LOCKSTEP_CORE_CLUSTER_ADMISSION_H_
#define LOCKSTEP_CORE_CLUSTER_ADMISSION_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/cluster/poll.h"

namespace lockstep {

// Decides which machines may join one job, gives them node numbers, and makes the job's agreement.
// The first machine's request sets the number of machines and the facts that the others must match.
class Admission {
 public:
  // Node numbers and the job's id are counted from `first_node`.
  explicit Admission(int64_t first_node, JoinRequest first = {});

  // Empty until the job has started, or a rejoining machine has brought it.
  const std::optional<JobAgreement>& agreement() const { return agreement_; }
  absl::Duration heartbeat_timeout() const { return rules_.heartbeat_timeout; }
  int max_machines() const { return rules_.max_machines; }
  int64_t next_node() const { return next_node_; }
  Instant last_arrival() const { return last_arrival_; }
  // "node2 was refused: ..."
  const std::string& last_refusal() const { return last_refusal_; }
  // The options that all rounds of the job share. It needs the agreement.
  MembershipOptions MembershipDefaults() const;

  // A new machine goes through these four in order.

  // Whether this job has no machine left, so that the new machine begins the next job.
  bool BeginsNextJob(const Introduction& newcomer, const MachineTable& machines, Instant now) const;
  // Says why the machine cannot be considered yet, or returns "". Whether it is late for this job
  // or early for the next one shows only when this job's machines are heard again.
  std::string Delay(uint64_t nonce, const Introduction& newcomer, const MachineTable& machines,
                    bool is_job_ending, Instant now);
  // INVALID_ARGUMENT names the facts or runs that differ. FAILED_PRECONDITION: the machine belongs
  // to another job.
  absl::Status Check(const Introduction& newcomer, const MachineTable& machines);
  // Returns the machine's record. Only a rejoining machine has a node number yet.
  MachineRecord Accept(const Introduction& newcomer, Instant now);

  // Notes a machine that has left before the job started, for DescribeWait.
  void NoteDeparture(const JoinRequest& machine);

  // Whether the job has its most machines, or enough and no other has come for `settling_time`.
  bool CanStart(const MachineTable& machines, absl::Duration settling_time, Instant now) const;
  // Numbers the machines and makes the agreement. `random` names a new run.
  void Start(MachineTable& machines, const std::function<uint64_t()>& random);
  // Gives a node number to a machine that came after the start, if the job has room for it.
  void AssignIfRoom(MachineRecord& late, const MachineTable& machines);

  // Says why a machine of `machines` has no node number yet.
  std::string DescribeWait(const MachineTable& machines) const;

 private:
  absl::Status CheckFits(const Introduction& newcomer, const MachineTable& machines) const;
  std::string DescribeGathering(const MachineTable& machines) const;

  JoinRequest rules_;  // The first machine's request, with the facts that others have filled in.
  int64_t next_node_;
  std::optional<JobAgreement> agreement_;
  Instant last_arrival_;
  std::map<uint64_t, Instant> delayed_since_;    // By nonce.
  std::map<std::string, JoinRequest> departed_;  // By the name that messages use.
  std::string last_refusal_;
};

// Names the first few items of a container: "a, b and 3 more".
template <typename List>
std::string NameSome(const List& list, std::string_view separator = ", ") {
  constexpr size_t kMostNamed = 8;
  return ListFirst(list, kMostNamed, ListEnd::kCount, separator);
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ADMISSION_H_
