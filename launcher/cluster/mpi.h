// Loads the MPI plugin, which jobs use only under mpirun.

#ifndef LOCKSTEP_LAUNCHER_CLUSTER_MPI_H_
#define LOCKSTEP_LAUNCHER_CLUSTER_MPI_H_

#include <string>

#include "core/plugin/registry.h"
#include "launcher/cluster/placement.h"
#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

inline constexpr const char* kMpi = "mpi";

// Adds the MPI communicator to the registry, without starting MPI.
absl::Status LoadMpiUnstarted(Registry& registry);

// Loads the plugin if the job names the communicator `mpi`. For `auto`, loads it if mpirun runs the
// job on CPUs across machines.
absl::Status LoadMpiFor(const YamlNode& job, const Placement& placement, int ranks,
                        Registry& registry);

// Loads the plugin and starts MPI, in a worker whose launcher loaded it with LoadMpiFor.
absl::Status LoadMpi(Registry& registry);

// Returns the host on which mpirun has put rank 0, or an empty string if that is unknown. Call it
// before there are other threads.
std::string FindFirstMpiHost();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_MPI_H_
