// Binds ranks to cores. Without that, the system may put two ranks on one core, where each waits
// for the other, or move ranks away from their caches and their memory.

#ifndef LOCKSTEP_LAUNCHER_SYSTEM_CORES_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_CORES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// The limits on a process's cores.
struct CoreLimits {
  static CoreLimits OfThisProcess();

  int mask;    // The cores in its affinity mask.
  int cpuset;  // The cores that it could be bound to: the container's, allocation's or machine's.
  std::optional<int64_t> quota;  // Its cgroup's.
};

// Returns how many cores one of a machine's `tasks` may use, and at least 1. The quota and the
// cpuset cover all the tasks. So does the mask, unless their scheduler `may_bind` them, in which
// case their masks are taken to be spread evenly over the cpuset.
int CoresPerTask(const CoreLimits& limits, int tasks, bool may_bind);

// Divides `cores` among the ranks, keeping the cores of a NUMA node, a socket and a physical core
// together. The result is empty if there are fewer cores than threads, or if some cores are slower
// than others. /sys is read under `root`.
std::vector<std::vector<int>> DivideCores(std::vector<int> cores, int ranks, int threads,
                                          const std::string& root);

// Returns the cores in the calling thread's affinity mask.
std::vector<int> AllowedCores();

// Binds the calling thread to `cores` for this object's lifetime. Processes that the thread starts
// meanwhile stay bound.
class CoreBinding {
 public:
  explicit CoreBinding(const std::vector<int>& cores);
  CoreBinding(const CoreBinding&) = delete;
  CoreBinding& operator=(const CoreBinding&) = delete;
  ~CoreBinding();

 private:
  std::vector<int> before_ = AllowedCores();
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_CORES_H_
