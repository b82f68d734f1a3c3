// Lays a graph's intermediate values out in one workspace, so that running it allocates nothing.

#ifndef LOCKSTEP_CORE_GRAPH_MEMORY_PLAN_H_
#define LOCKSTEP_CORE_GRAPH_MEMORY_PLAN_H_

#include <vector>

#include "core/graph/graph.h"

namespace lockstep {

// The port of the workspace, beside the caller's ports 0, 1, ...
inline constexpr int kWorkspacePort = -1;

struct MemoryPlan {
  // Copies a result that cannot be computed at its location, because it is an input or is stored
  // twice.
  struct FinalCopy {
    Location target;
    Location source;
    size_t bytes;
  };

  std::vector<int> nodes;           // The nodes that lead to a result, in order.
  std::vector<Location> locations;  // By ValueId, for the values that those nodes touch.
  std::vector<FinalCopy> copies;    // These run after the last node.
  size_t workspace_bytes = 0;
};

// Values share memory unless they are alive at the same time.
MemoryPlan PlanMemory(const Graph& graph);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_MEMORY_PLAN_H_
