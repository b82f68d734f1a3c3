#ifndef LOCKSTEP_CORE_CLUSTER_COORDINATOR_CLIENT_H_
#define LOCKSTEP_CORE_CLUSTER_COORDINATOR_CLIENT_H_

#include <memory>
#include <string>

#include "core/cluster/membership.h"
#include "core/collective/rendezvous.h"

namespace lockstep {

// A worker's membership in a group. Heartbeats come from a thread of its own, so a slow rank is
// not taken for a dead one, and no training step waits on the coordinator.
class CoordinatorClient : public Rendezvous {
 public:
  // Returns when the whole group has joined. The coordinator need not be up yet.
  static absl::StatusOr<std::unique_ptr<CoordinatorClient>> Join(const std::string& address,
                                                                 const Member& self,
                                                                 absl::Duration timeout);

  // These two never block: what they are given goes with a later heartbeat.
  virtual void SetStep(int64_t step) = 0;
  // Every rank must add the same sequence of records, so that none is lost with a rank.
  virtual void AddRecord(std::string record) = 0;

  // Delivers the remaining records and the outcome. No other call may follow.
  virtual absl::Status Leave(const absl::Status& outcome) = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_COORDINATOR_CLIENT_H_
