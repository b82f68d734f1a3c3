// This launcher's place in a job, from its flags and its scheduler.

#ifndef LOCKSTEP_LAUNCHER_CLUSTER_PLACEMENT_H_
#define LOCKSTEP_LAUNCHER_CLUSTER_PLACEMENT_H_

#include <optional>
#include <string>

#include "core/cluster/rpc/access.h"
#include "launcher/cluster/schedulers.h"

namespace lockstep {

// Those that are empty are taken from the LOCKSTEP_ variables of the same names.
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
  std::optional<HostPort> coordinator;  // Empty: the job is this launcher's alone.
  bool follows_scheduler = false;       // The address is task 0's, and that serves it.
  int min_nodes = 1;
  int max_nodes = 1;
  bool is_elastic = false;
  std::optional<ScheduledTask> task;
  Access access;

  bool is_cluster() const { return coordinator.has_value(); }
  bool has_remote_peers() const { return coordinator && !coordinator->is_loopback(); }
  int first_local_rank() const { return task ? task->local_index : 0; }
  // A scheduler joins its tasks' output, so one of them speaks for all.
  bool is_quiet() const { return task && task->index > 0; }
};

// Both take the token out of the environment, so that nothing else can pass it on. Call them before
// there are threads.
absl::StatusOr<Placement> FindPlacement(const ClusterFlags& flags);
// For the coordinator at `address`, or for a caller of it.
absl::StatusOr<Access> ReadAccess(const ClusterFlags& flags, const HostPort& address);

// A name stands for all of the machine's addresses, since a machine often knows its own name only
// as 127.0.1.1, where no other could reach it.
inline HostPort ListeningAddress(const HostPort& address) {
  return {address.is_numeric() || address.is_loopback() ? address.host : "0.0.0.0", address.port};
}

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_PLACEMENT_H_
