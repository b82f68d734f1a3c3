// The pass that chooses each value's type. Graphs are built and differentiated in float32, and this
// comes afterwards, so no layer, op or gradient has to know about bf16.

#ifndef LOCKSTEP_CORE_GRAPH_AUTOCAST_H_
#define LOCKSTEP_CORE_GRAPH_AUTOCAST_H_

#include <string_view>

#include "core/graph/graph.h"

namespace lockstep {

// Returns whether this kind of device has the kernel that casts. If not, its graphs stay float32.
bool HasBf16Kernels(const Registry& registry, std::string_view device_kind);

// Returns whether ChooseTypes has the node round that input to bf16, so that nothing changes if it
// is rounded already.
bool RoundsInput(const Registry& registry, const Node& node, size_t input,
                 std::string_view device_kind);

// Makes the products round their operands to bf16, and stores a value as bf16 if
//
//   - its producer's kernel and its readers' kernels all take that,
//   - it is neither a result, such as a weight's gradient, nor a term of one, and
//   - it comes from a product, or from bf16 values alone, or only products and sums read it.
//
// A residual stream thus stays float32, as it does under PyTorch's autocast. The graph's inputs
// keep their types, which may be bf16. Where a reader needs the other type, the value is cast,
// once.
Graph ChooseTypes(Graph graph, std::string_view device_kind);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_AUTOCAST_H_
