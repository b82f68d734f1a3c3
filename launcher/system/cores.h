// Left to itself, the system may put two ranks on one core, where each waits for the other, and
// moves ranks away from their caches and their memory.

#ifndef LOCKSTEP_LAUNCHER_SYSTEM_CORES_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_CORES_H_

#include <string>
#include <vector>

namespace lockstep {

// Divides `cores` among the ranks, keeping those of a NUMA node, a socket and a physical core
// together. Empty if there are too few for every thread to have one, or if some are slower than
// others. /sys lies under `root`.
std::vector<std::vector<int>> DivideCores(std::vector<int> cores, int ranks, int threads,
                                          const std::string& root);

// Those of the calling thread's affinity mask.
std::vector<int> AllowedCores();

// While it lives, the calling thread runs on those cores. Processes that it starts stay on them.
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
