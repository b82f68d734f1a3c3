// What a graph asks of a device, counted without running it.

#ifndef LOCKSTEP_CORE_GRAPH_WORK_H_
#define LOCKSTEP_CORE_GRAPH_WORK_H_

#include <cstdint>
#include <string_view>

#include "core/graph/graph.h"

namespace lockstep {

struct Work {
  double flops = 0;
  uint64_t bytes_moved = 0;  // The bytes that the kernels read, and those that they write.
};

// Lowers the graph first.
Work CountWork(const Graph& source, std::string_view device_kind);

// The operations of a node's products.
double FlopsOf(const Graph& graph, const Node& node);

// The bytes that a node moves if it reads or writes each of its operands once.
uint64_t OperandBytes(const Graph& graph, const Node& node);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_WORK_H_
