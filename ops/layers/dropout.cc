#include "ops/layers/layer_helpers.h"

namespace lockstep {
namespace {

absl::StatusOr<Activation> BuildDropout(LayerContext& layer) {
  Activation activation = layer.input();
  if (layer.attrs().GetFloat("p") == 1) layer.IgnoreInput("a p of 1 drops every value; lower p");
  if (!layer.training() || layer.attrs().GetFloat("p") == 0) return activation;
  LS_TRY_ASSIGN(activation.value,
                layer.graph().Apply("dropout", {activation.value, layer.draw_position()},
                                    layer.attrs().With("layer", layer.index())));
  return activation;
}

}  // namespace

void RegisterDropoutLayer(Registry& registry) {
  registry.Add("dropout", LayerDef{.params = {{"p", ParamType::kFloat, 0.5, kZeroToOne}},
                                   .build = BuildDropout,
                                   .keeps_range = true});
}

}  // namespace lockstep
