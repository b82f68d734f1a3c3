#include "ops/generation/generation.h"

#include "core/infer/generation_pass.h"
#include "ops/attention.h"
#include "ops/cached_attention.h"
#include "ops/generation/cacheable.h"

namespace lockstep {
namespace {

bool IsPlainProduct(const Node& node) {
  return node.op == "matmul" && !node.attrs.GetBool("transpose_a");
}

bool WidensInput(const Node& node, size_t input) {
  return input == 1 && (IsPlainProduct(node) || node.op == "embedding");
}

class CacheAdder {
 public:
  CacheAdder(Model& model, int64_t capacity) : graph_(model.graph), capacity_(capacity) {
    graph_.Store(model.output, {});
    nodes_ = graph_.TakeLiveNodes();
    graph_.TakeResults();
    added_.positions = graph_.Input(TensorSpec(graph_.spec(model.inputs)));
    added_.start = graph_.Input({DType::kI32, {1}});
  }

  absl::StatusOr<GenerationPass::Additions> Run() && {
    for (Node& node : nodes_) {
      if (node.op == "attention") {
        LS_TRY(AddCachedAttention(node));
      } else if (node.op == "add_positions") {
        LS_TRY(LookUpPositions(node));
      } else {
        if (node.op == "rotations") node.inputs = {added_.positions};
        if (IsPlainProduct(node)) node.attrs.Set(kStreamsWeights, true);
        graph_.Append(std::move(node));
      }
    }
    return std::move(added_);
  }

 private:
  // Appends a node that gives the first output of `old`.
  absl::Status Replace(const Node& old, const std::string& op, std::vector<ValueId> inputs,
                       Attrs attrs = {}) {
    LS_TRY_ASSIGN(const OpDef* def, graph_.registry().Find<OpDef>(op));
    LS_TRY_ASSIGN(const Specs outputs, def->infer(graph_.SpecsOf(inputs), attrs));
    CHECK(outputs == Specs{graph_.spec(old.outputs[0])});
    graph_.Append({op, def, std::move(inputs), {old.outputs[0]}, std::move(attrs)});
    return absl::OkStatus();
  }

  absl::Status AddCachedAttention(const Node& node) {
    const Attention a = DescribeAttention(graph_.SpecsOf(node.inputs), node.attrs);
    const Attrs attrs = node.attrs.With("head_dim", a.head_dim).With("scale", double{a.scale});
    const ValueId before = graph_.Input(CacheSpec(attrs, capacity_));
    std::vector<ValueId> inputs = {before, added_.start};
    inputs.insert(inputs.end(), node.inputs.begin() + (a.packed ? 0 : 1), node.inputs.end());
    LS_TRY_ASSIGN(const ValueId after, graph_.Apply("extend_cache", inputs, attrs));
    added_.caches.push_back({before, after});
    return Replace(node, "cached_attention", {after, added_.start, node.inputs[0]}, attrs);
  }

  absl::Status LookUpPositions(const Node& node) {
    const Shape shape = graph_.spec(node.inputs[0]).shape;
    const ValueId table = node.inputs[1];
    const ValueId ids = graph_.View(added_.positions, {shape[1]});
    LS_TRY_ASSIGN(
        const ValueId rows,
        graph_.Apply("embedding", {ids, table}, {{"num_embeddings", graph_.spec(table).shape[0]}}));
    return Replace(node, "add", {node.inputs[0], graph_.View(rows, shape)});
  }

  Graph& graph_;
  int64_t capacity_;
  std::vector<Node> nodes_;
  GenerationPass::Additions added_;
};

}  // namespace

void RegisterGenerationPass(Registry& registry) {
  const auto add_caches = [](Model& model, int64_t capacity) {
    return CacheAdder(model, capacity).Run();
  };
  registry.Add(GenerationPass::kName, GenerationPass{CheckCacheable, add_caches, WidensInput});
}

}  // namespace lockstep
