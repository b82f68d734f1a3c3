#ifndef LOCKSTEP_CORE_CLUSTER_COORDINATOR_H_
#define LOCKSTEP_CORE_CLUSTER_COORDINATOR_H_

#include <memory>
#include <string>
#include <vector>

#include "core/cluster/membership.h"

namespace lockstep {

// Serves proto/coordinator.proto over gRPC, on threads of its own. It only translates: Membership
// makes the decisions. Thread-safe.
class Coordinator {
 public:
  // Port 0 takes a free one.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(
      const MembershipOptions& options, const std::string& listen = "127.0.0.1:0");

  // Ends the calls that are waiting.
  virtual ~Coordinator() = default;

  // HOST:PORT, with the port that was taken.
  virtual const std::string& address() const = 0;

  // For the supervisor, who learns of a death long before the heartbeats do.
  virtual void ReportExit(const WorkerId& id, const std::string& how) = 0;

  virtual Membership Snapshot() const = 0;
  // By the wall clock. Meaningful once the group has formed.
  virtual absl::Time formed_at() const = 0;

  // The records that arrived since the last call: in order, each once, with no gap.
  virtual std::vector<std::string> TakeRecords() = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_COORDINATOR_H_
