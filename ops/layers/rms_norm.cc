#include <limits>

#include "ops/layers/layer_helpers.h"
#include "ops/layers/layout.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

absl::StatusOr<Activation> BuildRmsNorm(LayerContext& layer) {
  Graph& graph = layer.graph();
  const Shape shape = layer.input_shape();
  LS_TRY_ASSIGN(const Shape normalized, NormalizedShape(layer));
  LS_TRY_ASSIGN(const ValueId x, ToVisibleOrder(graph, layer.input()));
  std::vector<ValueId> inputs = {AsMatrix(graph, x, shape.size() - normalized.size())};
  if (layer.attrs().GetBool("elementwise_affine")) {
    LS_TRY_ASSIGN(const ValueId weight, layer.AddParameter("weight", normalized, {.scale = 1}));
    inputs.push_back(graph.View(weight, {NumElements(normalized)}));
  }
  LS_TRY_ASSIGN(const ValueId y, graph.Apply("rms_norm", inputs, layer.attrs()));
  return Activation{graph.View(y, shape)};
}

}  // namespace

void RegisterRmsNormLayer(Registry& registry) {
  using enum ParamType;
  constexpr double kEpsilon = std::numeric_limits<float>::epsilon();
  registry.Add("rms_norm", LayerDef{{Optional("normalized_shape", kInts, kSize),
                                     {"eps", kFloat, kEpsilon, kPositive},
                                     Flag("elementwise_affine", true)},
                                    BuildRmsNorm});
}

}  // namespace lockstep
