// The activation layers, and the add and mul layers that join several inputs.

#include "ops/layers/layer_helpers.h"
#include "ops/layers/layout.h"

namespace lockstep {
namespace {

absl::StatusOr<Activation> Activate(LayerContext& layer, std::string_view op) {
  Activation activation = layer.input();
  LS_TRY_ASSIGN(activation.value, layer.graph().Apply(op, {activation.value}));
  return activation;
}

absl::StatusOr<Activation> BuildGelu(LayerContext& layer) {
  return Activate(layer, layer.attrs().GetString("approximate") == "tanh" ? "gelu_tanh" : "gelu");
}

absl::StatusOr<Activation> Combine(LayerContext& layer, std::string_view op) {
  for (const Activation input : layer.inputs()) {
    const Shape shape = VisibleShape(layer.graph(), input);
    if (shape == layer.input_shape()) continue;
    return Invalid("its inputs are ", FormatSampleShape(SampleOf(layer.input_shape())), " and ",
                   FormatSampleShape(SampleOf(shape)), "; give them the same shape");
  }
  LS_TRY_ASSIGN(const auto inputs, ToCommonLayout(layer));
  Activation result = inputs.front();
  for (const Activation input : std::span(inputs).subspan(1)) {
    LS_TRY_ASSIGN(result.value, layer.graph().Apply(op, {result.value, input.value}));
  }
  return result;
}

}  // namespace

void RegisterElementwiseLayers(Registry& registry) {
  for (const auto& [op, range] : {std::pair("relu", kNonNegative),
                                  {"tanh", {-1, 1}},
                                  {"sigmoid", kZeroToOne},
                                  {"silu", {.min = -0.2785}}}) {
    registry.Add(op, LayerDef{.build = [op](LayerContext& layer) { return Activate(layer, op); },
                              .range = range});
  }
  registry.Add("gelu", LayerDef{.params = {Choice("approximate", {"none", "tanh"})},
                                .build = BuildGelu,
                                .range = {.min = -0.17}});
  for (const char* name : {"add", "mul"}) {
    registry.Add(name,
                 LayerDef{.build = [name](LayerContext& layer) { return Combine(layer, name); },
                          .joins_inputs = true});
  }
}

}  // namespace lockstep
