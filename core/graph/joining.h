#ifndef LOCKSTEP_CORE_GRAPH_JOINING_H_
#define LOCKSTEP_CORE_GRAPH_JOINING_H_

#include <string_view>

#include "core/graph/graph.h"

namespace lockstep {

// Returns the name of a joined op, which computes `first` and then `second`, and stores the outputs
// of both. `second` thus need not read its input 0 from memory: that is output 0 of `first`. A
// device may register a kernel under this name, which must take any mix of types.
//
// The kernel gets the first op's inputs and outputs, then the second op's other inputs and its
// outputs, and the attributes of both. The first op's `may_overwrite` and `flops` apply to it.
// `first` may be fused, or joined itself. In the latter case `second` reads output 0 of the last op
// that kept the number of elements. All the ops see that value with the same last size.
inline std::string JoinedOp(std::string_view first, std::string_view second) {
  return absl::StrCat(first, "&", second);
}

// Joins nodes wherever this kind of device has a kernel for them.
Graph JoinNodes(Graph graph, std::string_view device_kind);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_JOINING_H_
