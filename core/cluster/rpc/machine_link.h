#ifndef LOCKSTEP_CORE_CLUSTER_RPC_MACHINE_LINK_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_MACHINE_LINK_H_

#include <functional>
#include <memory>

#include "core/cluster/machine.h"
#include "core/cluster/rpc/access.h"

namespace lockstep {

// A launcher's link to the coordinator. A thread of its own does the talking, so nothing here waits
// for the network. It introduces the machine anew to a coordinator that has restarted.
class MachineLink {
 public:
  struct View {
    absl::Status refusal;
    absl::Status trouble;     // With the latest call.
    bool has_heard = false;   // From any coordinator.
    bool is_dropped = false;  // The job has gone on without this machine.
    std::string waits_for;    // If the coordinator is holding it up.
    std::optional<NodeAssignment> assignment;
    // The name of the round that was under way when it came.
    std::optional<std::string> missed_round;
    std::string stopped_by;  // "SIGTERM on node2"

    // Of the round that it has asked for.
    bool is_in_round = false;
    std::vector<ClusterEvent> events;  // Since the last look.
    std::optional<Ending> ending;
  };

  // The coordinator need not be up yet. The link's thread calls `on_change`.
  static std::unique_ptr<MachineLink> Connect(const std::string& address, const Access& access,
                                              uint64_t nonce, const JoinRequest& join_request,
                                              std::function<void()> on_change);

  // Tells the coordinator, if it can be reached, that the machine leaves.
  virtual ~MachineLink() = default;

  virtual View Look() = 0;

  // Asks for the next round, or for the missed one, and gives its number. It needs a seat, and
  // that no worker is left.
  virtual int AskFor(const Round& round) = 0;
  // The launcher learns of a death long before the heartbeats do.
  virtual void TellOfWorkers(const std::vector<Member>& running,
                             const std::vector<Member>& suspended,
                             const std::vector<WorkerExit>& exits) = 0;
  virtual void TellOfStop(const std::string& signal) = 0;

  // Makes the next call at once, and waits for its answer up to `patience`.
  virtual void Refresh(absl::Duration patience) = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_MACHINE_LINK_H_
