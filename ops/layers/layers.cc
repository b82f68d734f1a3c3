#include "ops/layers/layers.h"

#include "ops/layers/layer_helpers.h"

namespace lockstep {

void RegisterLayers(Registry& registry) {
  RegisterAttentionLayer(registry);
  RegisterConvolutionLayer(registry);
  RegisterDropoutLayer(registry);
  RegisterElementwiseLayers(registry);
  RegisterEmbeddingLayer(registry);
  RegisterLayoutLayers(registry);
  RegisterLinearLayer(registry);
  RegisterLosses(registry);
  RegisterNormalizationLayers(registry);
  RegisterPoolingLayers(registry);
  RegisterPositionLayer(registry);
  RegisterRmsNormLayer(registry);
  registry.Add("repeat", LayerDef{.params = {Required("count", ParamType::kInt, kSize)},
                                  .repeats_layers = true});
}

}  // namespace lockstep
