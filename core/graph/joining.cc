#include "core/graph/joining.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/graph/kernel.h"

namespace lockstep {
namespace {

std::set<std::string> JoinedOpsOf(const Registry& registry, std::string_view device_kind) {
  std::set<std::string> ops;
  for (const std::string& name : registry.Names<KernelDef>()) {
    std::string_view op = name;
    if (absl::ConsumeSuffix(&op, KernelName("", device_kind)) && absl::StrContains(op, '&'))
      ops.emplace(op);
  }
  return ops;
}

class Joiner {
 public:
  Joiner(Graph& graph, std::set<std::string> ops)
      : graph_(graph),
        ops_(std::move(ops)),
        producers_(graph.values().size(), -1),
        replaces_input_(graph.values().size()) {
    std::set<int> input_ports;
    for (const Value& value : graph.values()) {
      if (value.binding) input_ports.insert(value.binding->port);
    }
    for (const Graph::Result& result : graph.results()) {
      if (input_ports.contains(result.location.port))
        replaces_input_[StorageOf(result.value)] = true;
    }
  }

  void Run() {
    for (Node& node : graph_.TakeLiveNodes()) {
      const int first = node.inputs.empty() ? -1 : producers_[StorageOf(node.inputs.front())];
      const bool joins = first >= 0 && CanJoin(first, node);
      for (const ValueId output : node.outputs)
        producers_[output] = joins ? first : static_cast<int>(chains_.size());
      if (joins) {
        Extend(chains_[first], node);
      } else {
        const ValueId tail = node.outputs.front();
        chains_.push_back({std::move(node), tail});
      }
    }
    for (Chain& chain : chains_) graph_.Append(std::move(chain.node));
  }

 private:
  struct Chain {
    Node node;
    ValueId tail;  // What a further op has to read.
  };

  ValueId StorageOf(ValueId id) const { return graph_.value(id).storage; }
  int64_t RowLength(ValueId id) const {
    const Shape& shape = graph_.spec(id).shape;
    return shape.empty() ? 1 : shape.back();
  }

  // The joined node runs in the first one's place. The second's other inputs must be ready by then
  // and stay as they are, and it must write nothing that the nodes in between may still read.
  bool CanJoin(int first, const Node& second) const {
    const Chain& chain = chains_[first];
    const auto is_ready = [&](ValueId id) {
      return producers_[StorageOf(id)] < first && !replaces_input_[StorageOf(id)];
    };
    const auto is_new = [&](const auto& attr) { return !chain.node.attrs.Has(attr.first); };
    return ops_.contains(JoinedOp(chain.node.op, second.op)) &&
           StorageOf(second.inputs.front()) == chain.tail &&
           RowLength(second.inputs.front()) == RowLength(chain.node.outputs.front()) &&
           second.is_backward == chain.node.is_backward &&
           std::ranges::all_of(std::span(second.inputs).subspan(1), is_ready) &&
           std::ranges::none_of(second.outputs, [&](ValueId id) { return replaces_input_[id]; }) &&
           std::ranges::all_of(second.attrs.entries(), is_new);
  }

  void Extend(Chain& chain, const Node& second) const {
    Node& node = chain.node;
    node.op = JoinedOp(node.op, second.op);
    node.inputs.insert(node.inputs.end(), second.inputs.begin() + 1, second.inputs.end());
    node.outputs.insert(node.outputs.end(), second.outputs.begin(), second.outputs.end());
    for (const auto& [name, value] : second.attrs.entries()) node.attrs.Set(name, value);
    if (graph_.spec(second.outputs.front()).elements() == graph_.spec(chain.tail).elements())
      chain.tail = second.outputs.front();
  }

  Graph& graph_;
  std::set<std::string> ops_;
  std::vector<Chain> chains_;
  // These two are indexed by storage. A producer is an index into `chains_`.
  std::vector<int> producers_;
  std::vector<bool> replaces_input_;
};

}  // namespace

Graph JoinNodes(Graph graph, std::string_view device_kind) {
  std::set<std::string> ops = JoinedOpsOf(graph.registry(), device_kind);
  if (!ops.empty()) Joiner(graph, std::move(ops)).Run();
  return graph;
}

}  // namespace lockstep
