#include "ops/layers/rms_norm.h"

#include <limits>

#include "ops/layers/layer_helpers.h"
#include "ops/layers/layout.h"

namespace lockstep {
namespace {

absl::StatusOr<Activation> BuildRmsNorm(LayerContext& layer) {
  const Attrs& attrs = layer.attrs();
  LS_TRY_ASSIGN(const Shape normalized, NormalizedShape(layer));
  LS_TRY_ASSIGN(const ValueId x, ToVisibleOrder(layer.graph(), layer.input()));
  LS_TRY_ASSIGN(const ValueId y,
                ApplyRmsNorm(layer, x,
                             {.shape = normalized,
                              .eps = attrs.GetFloat("eps"),
                              .offset = attrs.Has("offset") ? attrs.GetFloat("offset") : 0,
                              .scales = attrs.GetBool("elementwise_affine")}));
  return Activation{y};
}

}  // namespace

absl::StatusOr<ValueId> ApplyRmsNorm(LayerContext& layer, ValueId x, const RmsNorm& norm) {
  Graph& graph = layer.graph();
  const Shape shape = graph.spec(x).shape;
  const int64_t width = NumElements(norm.shape);
  std::vector<ValueId> inputs = {graph.View(x, {NumElements(shape) / width, width})};
  if (norm.scales) {
    LS_TRY_ASSIGN(const ValueId weight, layer.AddParameter(norm.prefix + "weight", norm.shape,
                                                           {.scale = 1 - norm.offset}));
    LS_TRY_ASSIGN(inputs.emplace_back(),
                  Affine(graph, graph.View(weight, {width}), 1, norm.offset));
  }
  LS_TRY_ASSIGN(const ValueId y, graph.Apply("rms_norm", inputs, {{"eps", norm.eps}}));
  return graph.View(y, shape);
}

void RegisterRmsNormLayer(Registry& registry) {
  using enum ParamType;
  constexpr double kEpsilon = std::numeric_limits<float>::epsilon();
  registry.Add("rms_norm", LayerDef{{Optional("normalized_shape", kInts, kSize),
                                     {"eps", kFloat, kEpsilon, kPositive},
                                     Optional("offset", kFloat),
                                     Flag("elementwise_affine", true)},
                                    BuildRmsNorm});
}

}  // namespace lockstep
