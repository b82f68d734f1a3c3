// What a scheduler's environment variables say about this process.

#ifndef LOCKSTEP_LAUNCHER_CLUSTER_SCHEDULERS_H_
#define LOCKSTEP_LAUNCHER_CLUSTER_SCHEDULERS_H_

#include <functional>
#include <optional>
#include <string>

#include "core/cluster/rpc/address.h"

namespace lockstep {

// One of the copies of the program that a scheduler has started for a job.
struct ScheduledTask {
  std::string scheduler;  // "Slurm"
  int index = 0;
  std::string count;    // The number of tasks, as --nodes writes it. Empty if unknown.
  int local_index = 0;  // The local index and count cover the tasks on this host.
  int local_count = 1;
  std::optional<int> ranks;  // The default for -n.
  HostPort coordinator;      // Its host is empty if the scheduler does not name one.
  bool serves_coordinator = false;
  bool is_numbered = true;  // False if the scheduler gives only the count.

  // Whether the scheduler may have bound each task to cores of its own.
  bool may_be_bound() const { return scheduler != "torchrun"; }
  bool is_mpi() const { return scheduler == "mpirun"; }
  // The number of tasks that there are known to be, or with MIN:MAX that there may be.
  int KnownCount() const;
};

// Looks up a variable, and returns an empty string if it is not set.
using Environment = std::function<std::string(const std::string&)>;

// Returns this process's task, if a scheduler started it. Schedulers can nest, and the innermost
// one counts. `full_name` returns this machine's fully qualified name.
absl::StatusOr<std::optional<ScheduledTask>> FindTask(
    const Environment& environment, const std::function<std::string()>& full_name);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_SCHEDULERS_H_
