#ifndef LOCKSTEP_CORE_CLUSTER_POLLER_H_
#define LOCKSTEP_CORE_CLUSTER_POLLER_H_

#include <optional>
#include <string>
#include <vector>

#include "core/cluster/poll.h"

namespace lockstep {

// A launcher's side of the poll: what to send next, and what the replies have said so far. It
// introduces the machine again to a coordinator that has restarted. It is a pure state machine, and
// MachineLink gives it a thread and a connection.
class Poller {
 public:
  struct View {
    absl::Status refusal;     // Why the machine may not take part. It is final.
    absl::Status trouble;     // The error of the latest call.
    bool has_heard = false;   // Whether any coordinator has answered.
    bool is_dropped = false;  // The job has gone on without this machine.
    std::string waits_for;    // Why the coordinator makes this machine wait, if it does.
    std::optional<NodeAssignment> assignment;
    // The plan of the round that was under way when this machine joined.
    std::optional<std::string> missed_round;
    std::string stopped_by;  // "SIGTERM on node2"

    // These are about the round that this machine has asked for.
    bool is_in_round = false;
    bool is_sharded = false;           // As the round has it.
    std::vector<ClusterEvent> events;  // Those since the last call of Look.
    std::optional<Ending> ending;
  };

  Poller(uint64_t nonce, JoinRequest join_request);

  // MachineLink describes these four.
  View Look();
  int AskFor(const Round& round);
  void TellOfWorkers(const std::vector<Member>& running, const std::vector<Member>& suspended,
                     const std::vector<WorkerExit>& exits);
  void TellOfStop(const std::string& signal);
  // Makes the next call the last.
  void Leave() { request_.is_leaving = true; }

  // Only one call may be under way, so these two alternate. HandleReply returns whether the
  // launcher should look at once.
  PollRequest NextRequest();
  bool HandleReply(const PollRequest& request, const absl::StatusOr<PollReply>& reply);

  // The next call is due after `period`, or at once if it is urgent, or never if polling has ended.
  absl::Duration period() const { return period_; }
  bool is_urgent() const { return is_urgent_; }
  void MakeUrgent() { is_urgent_ = true; }
  bool has_ended() const { return has_ended_; }

 private:
  bool Apply(const PollRequest& request, const PollReply& reply);

  PollRequest request_;
  Introduction introduction_;
  bool needs_introduction_ = true;
  int missed_number_ = 0;  // The number of View::missed_round, or 0.
  View view_;
  absl::Duration period_ = absl::Milliseconds(50);
  bool is_urgent_ = false;
  bool has_ended_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_POLLER_H_
