// Sums that are made in a result's own memory, so that no second copy of the result is needed.

#ifndef LOCKSTEP_CORE_GRAPH_ACCUMULATION_H_
#define LOCKSTEP_CORE_GRAPH_ACCUMULATION_H_

#include "core/graph/graph.h"

namespace lockstep {

// Makes every result add to its location, unless its port is below `first_port`.
Graph Accumulating(Graph graph, int first_port = 0);

// The pass that turns a result which adds into an addition, right after the value is computed. A
// result that is a sum of several terms, such as a shared weight's gradient, takes them one by one
// at its location. Fuse can then merge each addition into the op that computes the term.
Graph SumInPlace(Graph graph);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_ACCUMULATION_H_
