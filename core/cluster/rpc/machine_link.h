#ifndef LOCKSTEP_CORE_CLUSTER_RPC_MACHINE_LINK_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_MACHINE_LINK_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/cluster/access.h"
#include "core/cluster/poller.h"

namespace lockstep {

// A launcher's link to the coordinator. A thread of its own makes the calls that a Poller asks for,
// so only Refresh and the destructor wait for the network. Thread-safe.
class MachineLink {
 public:
  using View = Poller::View;

  // The coordinator need not be up yet. The link's thread calls `on_change` when the launcher
  // should look at once.
  static std::unique_ptr<MachineLink> Connect(const std::string& address, const Access& access,
                                              uint64_t nonce, const JoinRequest& join_request,
                                              std::function<void()> on_change);

  // Tells the coordinator, if it can be reached, that the machine leaves.
  virtual ~MachineLink() = default;

  // Returns what the coordinator has said so far. Each event is returned once.
  virtual View Look() = 0;

  // Asks for the next round, or for the missed one, and returns its number. The machine must have
  // its assignment, and none of its workers may be left.
  virtual int AskFor(const Round& round) = 0;
  // Passes on the workers' states, since the launcher sees a death long before heartbeats show it.
  // Pass each exit once.
  virtual void TellOfWorkers(const std::vector<Member>& running,
                             const std::vector<Member>& suspended,
                             const std::vector<WorkerExit>& exits) = 0;
  // Asks all machines to stop the job.
  virtual void TellOfStop(const std::string& signal) = 0;

  // Makes the next call at once, and waits up to `timeout` for its answer.
  virtual void Refresh(absl::Duration timeout) = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_MACHINE_LINK_H_
