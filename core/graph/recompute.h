#ifndef LOCKSTEP_CORE_GRAPH_RECOMPUTE_H_
#define LOCKSTEP_CORE_GRAPH_RECOMPUTE_H_

#include "core/graph/graph.h"

namespace lockstep {

// Trades time for memory. The pass cuts the forward nodes into segments, at the places that give
// the lowest peak. Only the values that cross a cut stay in memory. Copies of a segment's nodes
// compute its other values again, just before backward first reads them.
//
// A copy has its original's kernel, types and inputs, so no bit changes if this is the last pass.
// No node is copied twice, an exchange step is never copied, and a copy stores no result. The graph
// comes back as it is if it would need no less memory.
Graph Recompute(Graph graph);

// Saves less memory in the same way, for next to no time. It copies only cheap ops whose inputs
// backward keeps anyway, such as norms and activations. The graph also comes back as it is if the
// copies would move more than `spare_bytes_per_flop` for each operation of its products.
Graph RecomputeCheapValues(Graph graph, double spare_bytes_per_flop);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_RECOMPUTE_H_
