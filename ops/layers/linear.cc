#include "ops/layers/linear.h"

#include "core/base/hash.h"
#include "ops/layers/layer_helpers.h"
#include "ops/layers/layout.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

absl::StatusOr<Activation> BuildLinear(LayerContext& layer) {
  const Attrs& attrs = layer.attrs();
  LS_TRY(CheckGivenSize(layer, "in_features", layer.input_shape().back()));
  LS_TRY_ASSIGN(const ValueId x, ToVisibleOrder(layer.graph(), layer.input()));
  LS_TRY_ASSIGN(const ValueId y,
                Project(layer, x,
                        {.features = attrs.GetInt("out_features"),
                         .bias = attrs.GetBool("bias"),
                         .tie_to = attrs.Has("tie_to") ? attrs.GetString("tie_to") : ""}));
  return Activation{y};
}

// Gives what the adapter adds to its module's output. The scaling applies between the two products,
// where the fewest numbers are.
absl::StatusOr<ValueId> ApplyAdapter(LayerContext& layer, const LayerContext::Adapter& adapter,
                                     ValueId x) {
  Graph& graph = layer.graph();
  if (const double p = adapter.spec->lora_dropout; p > 0 && layer.training()) {
    const auto key = static_cast<int64_t>(HashBytes(adapter.module));
    LS_TRY_ASSIGN(x,
                  graph.Apply("dropout", {x, layer.draw_position()}, {{"p", p}, {"layer", key}}));
  }
  const Attrs linear = {{"transpose_a", false}, {"transpose_b", true}};
  x = AsMatrix(graph, x, graph.spec(x).shape.size() - 1);
  LS_TRY_ASSIGN(x, graph.Apply("matmul", {x, adapter.a}, linear));
  LS_TRY_ASSIGN(x, Affine(graph, x, adapter.spec->scaling()));
  return graph.Apply("matmul", {x, adapter.b}, linear);
}

}  // namespace

absl::StatusOr<ValueId> Project(LayerContext& layer, ValueId x, const Projection& to) {
  Graph& graph = layer.graph();
  Shape shape = graph.spec(x).shape;
  const Initializer init = UniformForFanIn(shape.back());
  const Shape weight =
      to.transposed ? Shape{shape.back(), to.features} : Shape{to.features, shape.back()};
  std::vector<ValueId> inputs = {AsMatrix(graph, x, shape.size() - 1)};
  LS_TRY_ASSIGN(inputs.emplace_back(),
                to.tie_to.empty()
                    ? layer.AddParameter(to.prefix + "weight", weight, init)
                    : At("tie_to", layer.ShareParameter("weight", weight, to.tie_to)));
  if (to.bias) {
    LS_TRY_ASSIGN(inputs.emplace_back(),
                  layer.AddParameter(to.prefix + "bias", {to.features}, init));
  }
  LS_TRY_ASSIGN(const auto adapter, layer.AddLinearModule(to.prefix, shape.back(), to.features));
  // The adapter comes first, so that the addition fuses with the base's product and precedes its
  // rounding. Added to a bf16 number, a change of less than half its last place would vanish.
  std::optional<ValueId> change;
  if (adapter) {
    LS_TRY_ASSIGN(change, ApplyAdapter(layer, *adapter, x));
  }
  LS_TRY_ASSIGN(ValueId y, graph.Apply("matmul", inputs,
                                       {{"transpose_a", false}, {"transpose_b", !to.transposed}}));
  if (change) {
    LS_TRY_ASSIGN(y, graph.Apply("add", {y, *change}));
  }
  shape.back() = to.features;
  return graph.View(y, shape);
}

void RegisterLinearLayer(Registry& registry) {
  using enum ParamType;
  registry.Add("linear", LayerDef{{Optional("in_features", kInt, kSize),
                                   Required("out_features", kInt, kSize), Flag("bias", true),
                                   Optional("tie_to", kString)},
                                  BuildLinear});
}

}  // namespace lockstep
