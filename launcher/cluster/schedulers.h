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
  std::string count;    // As for --nodes. Empty if the scheduler does not say.
  int local_index = 0;  // These two are among the tasks on this computer.
  int local_count = 1;
  std::optional<int> ranks;  // The default for -n.
  HostPort coordinator;      // Where task 0 is. Under mpirun the host may be unknown, and empty.

  bool is_mpi() const { return scheduler == "mpirun"; }
};

// Gives an empty text for a variable that is not set.
using Environment = std::function<std::string(const std::string&)>;

// The innermost scheduler's, since they nest. `full_name` gives this machine's, with its domain.
absl::StatusOr<std::optional<ScheduledTask>> FindTask(
    const Environment& environment, const std::function<std::string()>& full_name);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_SCHEDULERS_H_
