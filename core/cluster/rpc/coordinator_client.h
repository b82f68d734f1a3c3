#ifndef LOCKSTEP_CORE_CLUSTER_RPC_COORDINATOR_CLIENT_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_COORDINATOR_CLIENT_H_

#include <functional>
#include <memory>
#include <string>

#include "core/cluster/access.h"
#include "core/cluster/member.h"
#include "core/collective/rendezvous.h"

namespace lockstep {

// A worker's view of one group. Once the group has ended, both channels fail with ABORTED.
struct Group {
  Assignment assignment;
  std::shared_ptr<Rendezvous> rendezvous;
  std::shared_ptr<Rendezvous> background;  // For a second thread; it has its own barriers.
};

struct ClientOptions {
  Access access;
  bool has_remote_peers = false;  // See NetworkLocation.
  // Says what the worker is doing. Other threads call it, and it must not block. May be null.
  std::function<RankStatus()> doing;
  absl::Duration path_timeout = NetworkLocation().path_timeout;
};

// A worker's link to the coordinator, through all its groups. Heartbeats come from a thread of its
// own, so a slow rank is not taken for a dead one, and no training step waits on the coordinator.
// It must outlive the groups that it gives out.
class CoordinatorClient {
 public:
  using Options = ClientOptions;

  // The coordinator need not be up yet.
  static std::unique_ptr<CoordinatorClient> Connect(const std::string& address, const Member& self,
                                                    Options options = {});

  virtual ~CoordinatorClient() = default;

  // Ends this worker's group, if it has one, and returns when the next has formed. `reason` is
  // the error that it met there, if any.
  virtual absl::StatusOr<Group> Join(const absl::Status& reason, absl::Duration timeout) = 0;

  // Whether the ranks should join again between two steps. The answer comes with the heartbeats.
  virtual bool newcomer_waits() const = 0;

  // Ends this worker's group and all its calls, now and later, with no word to the coordinator. Any
  // thread may call it.
  virtual void GiveUp() = 0;

  // Tells the coordinator how this worker ends. No other call may follow.
  virtual absl::Status Leave(const absl::Status& outcome, ExitReason exit_reason) = 0;
};

// Asks a coordinator what each rank of its latest group is doing.
absl::StatusOr<std::vector<RankInfo>> QueryStatus(const std::string& address, const Access& access,
                                                  absl::Duration timeout);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_COORDINATOR_CLIENT_H_
