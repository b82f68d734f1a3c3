#include "core/graph/work.h"

#include "core/graph/lower.h"

namespace lockstep {

Work CountWork(const Graph& source, std::string_view device_kind) {
  const Graph graph = Lower(source, device_kind);
  Work work;
  for (const int index : graph.LiveNodes()) {
    const Node& node = graph.nodes()[index];
    const OpDef& def = *node.def;
    work.flops += FlopsOf(graph, node);
    work.bytes_moved +=
        def.bytes_moved ? def.bytes_moved(graph, node, device_kind) : OperandBytes(graph, node);
  }
  return work;
}

double FlopsOf(const Graph& graph, const Node& node) {
  if (!node.def->flops) return 0;
  return node.def->flops(graph.SpecsOf(node.inputs), graph.SpecsOf(node.outputs), node.attrs);
}

uint64_t OperandBytes(const Graph& graph, const Node& node) {
  uint64_t bytes = 0;
  for (const auto* operands : {&node.inputs, &node.outputs}) {
    for (const ValueId operand : *operands) bytes += graph.spec(operand).bytes();
  }
  return bytes;
}

}  // namespace lockstep
