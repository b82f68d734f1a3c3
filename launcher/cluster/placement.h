// This launcher's place in a job, from its flags and its scheduler.

#ifndef LOCKSTEP_LAUNCHER_CLUSTER_PLACEMENT_H_
#define LOCKSTEP_LAUNCHER_CLUSTER_PLACEMENT_H_

#include <optional>
#include <string>

#include "core/cluster/access.h"
#include "launcher/cluster/schedulers.h"

namespace lockstep {

// An empty flag takes its value from the LOCKSTEP_ variable of the same name.
struct ClusterFlags {
  std::string nodes;
  std::string coordinator;
  std::string token_file;
  bool insecure = false;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_ca;
};

struct Placement {
  std::optional<HostPort> coordinator;  // Empty if this launcher runs the job alone.
  bool follows_scheduler = false;       // True if the scheduler gave the address.
  int min_nodes = 1;
  int max_nodes = 1;
  bool is_elastic = false;
  std::optional<ScheduledTask> task;
  Access access;

  bool is_cluster() const { return coordinator.has_value(); }
  bool has_remote_peers() const { return coordinator && !coordinator->is_loopback(); }
  // A scheduler runs the same command in each task, so the host's earlier tasks also have `ranks`.
  int FirstLocalRank(int ranks) const { return task ? task->local_index * ranks : 0; }
  // A scheduler merges the output of its tasks, so only task 0 prints progress.
  bool is_quiet() const { return task && task->index > 0; }
};

// It removes the token from the environment, as ReadAccess does.
absl::StatusOr<Placement> FindPlacement(const ClusterFlags& flags);

// For a host name, the coordinator listens on all of the machine's addresses. A machine often
// resolves its own name to 127.0.1.1, which no other machine can reach.
inline HostPort ListeningAddress(const HostPort& address) {
  return {address.is_numeric() || address.is_loopback() ? address.host : "0.0.0.0", address.port};
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_PLACEMENT_H_
