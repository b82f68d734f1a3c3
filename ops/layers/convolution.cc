#include "ops/convolution.h"

#include "ops/layers/layer_helpers.h"

namespace lockstep {
namespace {

absl::StatusOr<Activation> BuildConv2d(LayerContext& layer) {
  LS_TRY_ASSIGN(const ValueId x, ImageInput(layer));
  LS_TRY(CheckGivenSize(layer, "in_channels", layer.input_shape()[1]));
  const int64_t out_channels = layer.attrs().GetInt("out_channels");
  LS_TRY_ASSIGN(const ConvolutionSpecs specs,
                DescribeConvolution(layer.graph().spec(x).shape, out_channels, layer.attrs()));
  LS_TRY(CheckShape(specs.filters.shape));

  const Initializer init = UniformForFanIn(specs.filters.elements() / out_channels);
  std::vector<ValueId> inputs = {x};
  LS_TRY_ASSIGN(inputs.emplace_back(), layer.AddParameter("weight", specs.filters.shape, init));
  if (layer.attrs().GetBool("bias")) {
    LS_TRY_ASSIGN(inputs.emplace_back(), layer.AddParameter("bias", {out_channels}, init));
  }
  LS_TRY_ASSIGN(const ValueId y, layer.graph().Apply("conv2d", inputs, layer.attrs()));
  return Activation{y, /*channels_last=*/true};
}

}  // namespace

void RegisterConvolutionLayer(Registry& registry) {
  using enum ParamType;
  constexpr double kMaxStep = 4096;  // oneDNN's memory grows with the square of a stride.
  registry.Add("conv2d", LayerDef{{Optional("in_channels", kInt, kSize),
                                   Required("out_channels", kInt, kSize),
                                   Required("kernel_size", kIntPair, kSize),
                                   {"stride", kIntPair, 1, {1, kMaxStep}},
                                   {"padding", kIntPair, 0, {0, kMaxStep}, {"same", "valid"}},
                                   {"dilation", kIntPair, 1, {1, kMaxStep}},
                                   {"groups", kInt, 1, kSize},
                                   Flag("bias", true),
                                   Choice("padding_mode", {"zeros"})},
                                  BuildConv2d});
}

}  // namespace lockstep
