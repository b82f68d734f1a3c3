#include "core/graph/autocast.h"

#include <algorithm>
#include <map>

#include "core/graph/autodiff.h"
#include "core/graph/kernel.h"

namespace lockstep {
namespace {

// An op's Autocast, as far as the device's kernel can follow it.
struct Policy : Autocast {
  bool rounds_graph_inputs = false;
};

Policy PolicyOf(const Registry& registry, const Node& node, std::string_view device_kind) {
  const auto kernel = registry.Find<KernelDef>(KernelName(node.op, device_kind));
  if (!node.def->autocast || !kernel.ok() || (*kernel)->dtypes == KernelTypes::kFloat32) return {};
  Policy policy = {node.def->autocast(node.attrs),
                   (*kernel)->dtypes == KernelTypes::kMixedAndRoundsInputs};
  policy.inputs = std::min(policy.inputs, node.inputs.size());
  policy.outputs = std::min(policy.outputs, node.outputs.size());
  return policy;
}

class TypeChooser {
 public:
  TypeChooser(Graph& graph, std::string_view device_kind)
      : graph_(graph), nodes_(graph.TakeLiveNodes()), uses_(graph.values().size()) {
    for (const Node& node : nodes_)
      policies_.push_back(PolicyOf(graph.registry(), node, device_kind));
  }

  void Run() {
    FindUses();
    SetTypes();
    for (size_t index = 0; index < nodes_.size(); ++index)
      AppendWithCasts(std::move(nodes_[index]), policies_[index]);
  }

 private:
  // How a value's memory is read.
  struct Uses {
    bool is_result = false;  // Or a term of one.
    bool needs_float32 = false;
    bool is_rounded = false;
    bool is_passed_on = false;  // By an op that is no product, into a value that may be bf16.
  };

  ValueId StorageOf(ValueId id) const { return graph_.value(id).storage; }

  void FindUses() {
    for (const Graph::Result& result : graph_.results())
      uses_[StorageOf(result.value)].is_result = true;
    for (size_t index = nodes_.size(); index-- > 0;) {
      const Node& node = nodes_[index];
      const Policy& policy = policies_[index];
      const bool passes_on = !policy.rounds && policy.outputs > 0;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        Uses& uses = uses_[StorageOf(node.inputs[i])];
        uses.is_result |= passes_on && uses_[node.outputs.front()].is_result;
        uses.needs_float32 |= i >= policy.inputs;
        uses.is_rounded |= policy.rounds;
        uses.is_passed_on |= passes_on;
      }
    }
  }

  void SetTypes() {
    std::vector<DType> dtypes;
    for (const Value& value : graph_.values()) dtypes.push_back(value.spec.dtype);
    const auto is_float32 = [&](ValueId id) { return dtypes[StorageOf(id)] == DType::kF32; };
    for (size_t index = 0; index < nodes_.size(); ++index) {
      const Node& node = nodes_[index];
      const Policy& policy = policies_[index];
      const bool comes_from_bf16 =
          policy.rounds ||
          std::ranges::none_of(std::span(node.inputs).first(policy.inputs), is_float32);
      for (const ValueId output : std::span(node.outputs).first(policy.outputs)) {
        const Uses& uses = uses_[output];
        if (!is_float32(output) || uses.is_result || uses.needs_float32) continue;
        if (comes_from_bf16 || (uses.is_rounded && !uses.is_passed_on))
          dtypes[output] = DType::kBF16;
      }
    }
    graph_.SetTypes(dtypes);
  }

  void AppendWithCasts(Node node, const Policy& policy) {
    if (policy.rounds) node.attrs.Set(Autocast::kRounds, true);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      ValueId& input = node.inputs[i];
      const DType dtype = graph_.spec(input).dtype;
      const bool is_graph_input = graph_.value(StorageOf(input)).producer < 0;
      if (i >= policy.inputs) {
        if (dtype == DType::kBF16) input = Cast(input, DType::kF32, node);
      } else if (policy.rounds && dtype == DType::kF32 &&
                 !(is_graph_input && policy.rounds_graph_inputs)) {
        input = Cast(input, DType::kBF16, node);
      }
    }
    graph_.Append(std::move(node));
  }

  ValueId Cast(ValueId id, DType dtype, const Node& reader) {
    const ValueId storage = StorageOf(id);
    if (!casts_.contains(storage)) {
      const Registry& registry = graph_.registry();
      const std::string& op = (*registry.Find<SumOps>(SumOps::kName))->cast;
      casts_[storage] = graph_.NewValue({dtype, graph_.spec(storage).shape});
      graph_.Append(
          {op, *registry.Find<OpDef>(op), {storage}, {casts_[storage]}, {}, reader.is_backward});
    }
    return graph_.View(casts_[storage], graph_.spec(id).shape);
  }

  Graph& graph_;
  std::vector<Node> nodes_;
  std::vector<Policy> policies_;
  // These two are indexed by storage.
  std::vector<Uses> uses_;
  std::map<ValueId, ValueId> casts_;
};

}  // namespace

bool HasBf16Kernels(const Registry& registry, std::string_view device_kind) {
  const auto ops = registry.Find<SumOps>(SumOps::kName);
  return ops.ok() && registry.Find<KernelDef>(KernelName((*ops)->cast, device_kind)).ok();
}

bool RoundsInput(const Registry& registry, const Node& node, size_t input,
                 std::string_view device_kind) {
  const Policy policy = PolicyOf(registry, node, device_kind);
  return policy.rounds && input < policy.inputs;
}

Graph ChooseTypes(Graph graph, std::string_view device_kind) {
  if (HasBf16Kernels(graph.registry(), device_kind)) TypeChooser(graph, device_kind).Run();
  return graph;
}

}  // namespace lockstep
