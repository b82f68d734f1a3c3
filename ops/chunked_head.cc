#include "ops/chunked_head.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "core/graph/device_pass.h"
#include "core/graph/work.h"
#include "ops/head_chunk.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

// Finds the nodes that one linear_cross_entropy can stand for.
class HeadMatcher {
 public:
  HeadMatcher(const Graph& graph, const Node& product, const Node& loss)
      : graph_(graph), product_(product), loss_(loss), outputs_(HeadOutput::kCount, -1) {
    outputs_[HeadOutput::kTotals] = loss.outputs.back();
  }

  // Returns false if the logits or their gradient are needed for anything else.
  bool Match(std::span<const int> live) {
    for (const Graph::Result& result : graph_.results()) {
      if (IsLarge(result.value)) return false;
    }
    for (const int index : live) {
      const Node& node = graph_.nodes()[index];
      if (&node == &loss_ ||
          std::ranges::none_of(node.inputs, [&](ValueId id) { return IsLarge(id); }))
        continue;
      const std::optional<int> role = RoleOf(node);
      if (!role || outputs_[*role] >= 0) return false;
      outputs_[*role] = node.outputs.front();
    }
    return true;
  }

  // By HeadOutput; -1 for those that nothing needs.
  const std::vector<ValueId>& outputs() const { return outputs_; }

 private:
  ValueId StorageOf(ValueId id) const { return graph_.value(id).storage; }
  ValueId gradient() const { return loss_.outputs.size() > 1 ? loss_.outputs.front() : -1; }
  bool IsLarge(ValueId id) const {
    return StorageOf(id) == product_.outputs.front() || StorageOf(id) == gradient();
  }
  bool Same(ValueId a, ValueId b) const {
    return StorageOf(a) == StorageOf(b) && graph_.spec(a) == graph_.spec(b);
  }

  std::optional<int> RoleOf(const Node& node) const {
    const std::vector<ValueId>& in = node.inputs;
    if (node.op == "tally_classes" && Same(in[0], loss_.inputs[0]) &&
        Same(in[1], loss_.inputs[1]) &&
        node.attrs.GetInt("ignore_index") == loss_.attrs.GetInt("ignore_index")) {
      return HeadOutput::kTallies;
    }
    const auto is_gradient = [&](ValueId id) {
      return StorageOf(id) == gradient() && graph_.spec(id) == graph_.spec(product_.outputs[0]);
    };
    if (node.op == "sum_rows" && is_gradient(in[0]) && product_.inputs.size() > 2)
      return HeadOutput::kBiasGradient;
    if (node.op != "matmul" || in.size() != 2) return std::nullopt;
    const bool flips = product_.attrs.GetBool("transpose_b");
    const bool flips_a = node.attrs.GetBool("transpose_a");
    const bool flips_b = node.attrs.GetBool("transpose_b");
    if (!flips_a && flips_b != flips && is_gradient(in[0]) && Same(in[1], product_.inputs[1]))
      return HeadOutput::kFeaturesGradient;
    if (flips_a && !flips_b && is_gradient(in[flips ? 0 : 1]) &&
        Same(in[flips ? 1 : 0], product_.inputs[0])) {
      return HeadOutput::kWeightGradient;
    }
    return std::nullopt;
  }

  const Graph& graph_;
  const Node& product_;
  const Node& loss_;
  std::vector<ValueId> outputs_;
};

// Returns the node that stands for `loss` and its head, if they are to go in chunks.
std::optional<Node> ChunkedHeadOf(const Graph& graph, const Node& loss, std::span<const int> live,
                                  HeadChunks chunks) {
  if (loss.op != "cross_entropy" || loss.attrs.Has(kIsChunk)) return std::nullopt;
  if (loss.attrs.Has("weight")) return std::nullopt;  // A chunk's loss has no class weights.
  const int64_t classes = graph.spec(loss.inputs[0]).shape.back();
  const int producer = graph.value(graph.value(loss.inputs[0]).storage).producer;
  if (classes < chunks.min_classes || producer < 0) return std::nullopt;
  const Node& product = graph.nodes()[producer];
  if (product.op != "matmul" || product.attrs.GetBool("transpose_a") ||
      graph.spec(product.outputs[0]).shape.back() != classes) {
    return std::nullopt;
  }
  HeadMatcher matcher(graph, product, loss);
  if (!matcher.Match(live)) return std::nullopt;

  const bool has_bias = product.inputs.size() > 2;
  Node head = {std::string(kChunkedHeadOp),
               *graph.registry().Find<OpDef>(kChunkedHeadOp),
               {product.inputs[0], product.inputs[1], loss.inputs[1]},
               matcher.outputs(),
               loss.attrs,
               /*is_backward=*/loss.attrs.GetBool("gradient")};
  if (has_bias) head.inputs.push_back(product.inputs[2]);
  head.attrs.Set("transpose_b", product.attrs.GetBool("transpose_b"));
  head.attrs.Set("has_bias", has_bias);
  head.attrs.Set("chunk_rows", chunks.rows);
  head.attrs.Set("class_multiple", chunks.class_multiple);
  return head;
}

// Rows whose target is ignored count too, since only a run can tell how many there are.
double HeadFlops(const Specs& in, const Specs& out, const Attrs&) {
  const int products = 1 + static_cast<int>(out[HeadOutput::kWeightGradient].elements() > 0) +
                       static_cast<int>(out[HeadOutput::kFeaturesGradient].elements() > 0);
  return 2.0 * products * static_cast<double>(in[HeadInput::kFeatures].shape[0]) *
         static_cast<double>(in[HeadInput::kWeight].elements());
}

// Here too, all rows count. The short chunk runs first, and the full ones add to what it wrote.
uint64_t HeadBytes(const Graph& graph, const Node& node, std::string_view device_kind) {
  const Specs inputs = graph.SpecsOf(node.inputs);
  const Specs outputs = graph.SpecsOf(node.outputs);
  const HeadChunker chunker = {graph.registry(), inputs, outputs, node.attrs};
  const auto bytes = [&](int64_t rows, bool adds) {
    return CountWork(chunker.BuildChunk(rows, adds).value(), device_kind).bytes_moved;
  };
  const int64_t rows = inputs[HeadInput::kFeatures].shape[0];
  const int64_t full = chunker.ChunkRows();
  return bytes((rows - 1) % full + 1, /*adds=*/node.op != kChunkedHeadOp) +
         (rows - 1) / full * bytes(full, /*adds=*/true);
}

}  // namespace

Graph ChunkHeads(Graph graph, HeadChunks chunks) {
  const std::vector<int> live = graph.LiveNodes();
  std::map<ValueId, Node> heads;  // By their totals.
  std::set<ValueId> replaced;
  for (const int index : live) {
    std::optional<Node> head = ChunkedHeadOf(graph, graph.nodes()[index], live, chunks);
    if (!head) continue;
    replaced.insert(head->outputs.begin(), head->outputs.end());
    heads[graph.nodes()[index].outputs.back()] = *std::move(head);
  }
  if (heads.empty()) return graph;
  // The head takes the loss's place. Nothing reads the logits any more, so their product is dead.
  for (Node& node : graph.TakeLiveNodes()) {
    if (const auto head = heads.find(node.outputs.back()); head != heads.end()) {
      for (ValueId& output : head->second.outputs) {
        if (output < 0) output = graph.NewValue(F32({0}));
      }
      graph.Append(std::move(head->second));
    } else if (!replaced.contains(node.outputs.front())) {
      graph.Append(std::move(node));
    }
  }
  return graph;
}

void RegisterChunkedHeadOp(Registry& registry) {
  const auto infer = [](const Specs&, const Attrs&) -> absl::StatusOr<Specs> {
    return Invalid("use matmul and cross_entropy, which Lockstep merges into this op");
  };
  const auto autocast = [](const Attrs&) { return Autocast{2, 0, /*rounds=*/true}; };
  registry.Add(kChunkedHeadOp, OpDef{.infer = infer,
                                     .flops = HeadFlops,
                                     .autocast = autocast,
                                     .adds_in_place = true,
                                     .bytes_moved = HeadBytes});
}

void RegisterChunkedHead(Registry& registry, std::string_view device_kind, HeadChunks chunks) {
  const KernelDef& matmul = **registry.Find<KernelDef>(KernelName("matmul", device_kind));
  for (const bool adds : {false, true}) {
    const std::string op = adds ? FusedOp(kChunkedHeadOp, "add") : std::string(kChunkedHeadOp);
    registry.Add(KernelName(op, device_kind), KernelDef{[=](const KernelSetup& setup) {
                                                          return PrepareChunkedHead(setup, adds);
                                                        },
                                                        matmul.repeats_bits, matmul.dtypes});
  }
  registry.Add(device_kind,
               DevicePass{[=](Graph graph) { return ChunkHeads(std::move(graph), chunks); }});
}

}  // namespace lockstep
