#include "core/graph/fusion.h"

#include <algorithm>
#include <map>

#include "core/graph/autodiff.h"
#include "core/graph/kernel.h"

namespace lockstep {
namespace {

// Counts how often each value's memory is read by a live node or stored as a result.
std::vector<int> CountReads(const Graph& graph, const std::vector<int>& live) {
  std::vector<int> reads(graph.values().size());
  for (const int node : live) {
    for (const ValueId input : graph.nodes()[node].inputs) ++reads[graph.value(input).storage];
  }
  for (const Graph::Result& result : graph.results()) ++reads[graph.value(result.value).storage];
  return reads;
}

// Returns the location at which each storage is a result.
std::vector<std::optional<Location>> FindResults(const Graph& graph) {
  std::vector<std::optional<Location>> locations(graph.values().size());
  for (const Graph::Result& result : graph.results()) {
    std::optional<Location>& location = locations[graph.value(result.value).storage];
    if (!location) location = result.location;
  }
  return locations;
}

int ProducerOf(const Graph& graph, ValueId value) {
  return graph.value(graph.value(value).storage).producer;
}

bool UsesBf16(const Graph& graph, const Node& node) {
  const auto is_bf16 = [&](ValueId id) { return graph.spec(id).dtype == DType::kBF16; };
  return node.attrs.Has(Autocast::kRounds) || std::ranges::any_of(node.inputs, is_bf16) ||
         std::ranges::any_of(node.outputs, is_bf16);
}

// Finds the fused kernels of one kind of device. The registry itself is slow to miss a name.
class FusedKernels {
 public:
  FusedKernels(const Registry& registry, std::string_view device_kind)
      : registry_(registry), device_kind_(device_kind) {}

  // Returns null if there is none, or if `second` cannot take the value as its input `position`.
  const KernelDef* Find(const Node& first, const Node& second, size_t position) {
    if (position > 0 && !second.def->commutes) return nullptr;
    const auto [entry, is_new] = kernels_.try_emplace(FusedOp(first.op, second.op));
    if (is_new) {
      entry->second =
          registry_.Find<KernelDef>(KernelName(entry->first, device_kind_)).value_or(nullptr);
    }
    return entry->second;
  }

 private:
  const Registry& registry_;
  std::string_view device_kind_;
  std::map<std::string, const KernelDef*> kernels_;
};

// Returns by storage the activations that have several readers, and can be fused with each.
std::map<ValueId, Node> FindRepeatable(const Graph& graph, FusedKernels& kernels) {
  const std::vector<int> live = graph.LiveNodes();
  const std::vector<int> reads = CountReads(graph, live);
  const std::vector<std::optional<Location>> results = FindResults(graph);
  // Only what lies in the workspace is sure to be unchanged when a later reader runs.
  const auto is_internal = [&](ValueId id) {
    return ProducerOf(graph, id) >= 0 && !results[graph.value(id).storage];
  };
  std::map<ValueId, Node> repeatable;
  for (const int index : live) {
    const Node& node = graph.nodes()[index];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const auto found = repeatable.find(graph.value(node.inputs[i]).storage);
      if (found != repeatable.end() && kernels.Find(found->second, node, i) == nullptr)
        repeatable.erase(found);
    }
    if (node.inputs.size() == 1 && node.outputs.size() == 1 && !node.def->may_overwrite.empty() &&
        reads[node.outputs[0]] > 1 && is_internal(node.inputs[0]) && is_internal(node.outputs[0])) {
      repeatable.emplace(node.outputs[0], node);
    }
  }
  return repeatable;
}

// Gives each reader of such an activation its own copy to fuse with, so that it is never stored.
void RepeatActivations(Graph& graph, FusedKernels& kernels) {
  const std::map<ValueId, Node> repeatable = FindRepeatable(graph, kernels);
  if (repeatable.empty()) return;
  for (Node& node : graph.TakeLiveNodes()) {
    for (ValueId& input : node.inputs) {
      const auto found = repeatable.find(graph.value(input).storage);
      if (found == repeatable.end()) continue;
      Node copy = found->second;
      copy.outputs = {graph.NewValue(graph.spec(found->first))};
      copy.is_backward = node.is_backward;
      input = graph.View(copy.outputs[0], graph.spec(input).shape);
      graph.Append(std::move(copy));
    }
    graph.Append(std::move(node));
  }
}

}  // namespace

Graph Fuse(Graph graph, std::string_view device_kind) {
  FusedKernels kernels(graph.registry(), device_kind);
  RepeatActivations(graph, kernels);
  const std::vector<int> live = graph.LiveNodes();
  std::vector<int> reads = CountReads(graph, live);
  std::vector<std::optional<Location>> results = FindResults(graph);
  // A node that writes a result may run earlier only if it adds to what the location holds, and no
  // other node reads that. Otherwise the nodes in between might still read an input there.
  const auto adds_in_place = [&](const Node& node, ValueId held) {
    const ValueId storage = graph.value(held).storage;
    const std::optional<Location> place =
        results[storage] ? results[storage] : graph.value(storage).binding;
    return node.op == (*graph.registry().Find<SumOps>(SumOps::kName))->add &&
           place == results[node.outputs.front()] && reads[storage] == (results[storage] ? 2 : 1);
  };
  for (const int second : live) {
    const Node& node = graph.nodes()[second];
    if (node.inputs.empty() || node.outputs.size() != 1) continue;
    // The merged node runs in the first node's place, so all other inputs must be ready by then.
    // Only the producer of the latest input can therefore be the first node.
    const auto latest = std::ranges::max_element(node.inputs, {},
                                                 [&](ValueId id) { return ProducerOf(graph, id); });
    const int first = ProducerOf(graph, *latest);
    const auto position = static_cast<size_t>(latest - node.inputs.begin());
    if (first < 0 || graph.nodes()[first].attrs.Has(kKeepsFloat32)) continue;
    const ValueId between = graph.value(*latest).storage;
    const auto from_first = [&](ValueId id) { return ProducerOf(graph, id) == first; };
    if (between != graph.nodes()[first].outputs.front() || reads[between] != 1 ||
        std::ranges::count_if(node.inputs, from_first) != 1) {
      continue;
    }
    if (results[node.outputs.front()] &&
        !(graph.nodes()[first].def->adds_in_place && node.inputs.size() == 2 &&
          adds_in_place(node, node.inputs[1 - position]))) {
      continue;
    }
    const KernelDef* kernel = kernels.Find(graph.nodes()[first], node, position);
    if (kernel == nullptr || (kernel->dtypes == KernelTypes::kFloat32 &&
                              (UsesBf16(graph, graph.nodes()[first]) || UsesBf16(graph, node)))) {
      continue;
    }
    reads[between] = reads[node.outputs.front()];
    results[between] = results[node.outputs.front()];
    graph.Merge(first, second, position, FusedOp(graph.nodes()[first].op, node.op));
  }
  return graph;
}

}  // namespace lockstep
