// The pooling layers, and the mean layer, which is built on average pooling.

#include "ops/layers/pooling.h"

#include "ops/layers/layer_helpers.h"
#include "ops/layers/layout.h"

namespace lockstep {
namespace {

Attrs PoolAttrs(const LayerContext& layer) {
  const Attrs& attrs = layer.attrs();
  return attrs.Has("stride") ? attrs : attrs.With("stride", attrs.Get("kernel_size"));
}

absl::StatusOr<Activation> BuildMaxPool(LayerContext& layer) {
  LS_TRY_ASSIGN(const ValueId x, ImageInput(layer));
  LS_TRY_ASSIGN(const ValueId y, ApplyMaxPool(layer.graph(), x, PoolAttrs(layer)));
  return Activation{y, /*channels_last=*/true};
}

absl::StatusOr<Activation> BuildAveragePool(LayerContext& layer) {
  LS_TRY_ASSIGN(const ValueId x, ImageInput(layer));
  LS_TRY_ASSIGN(const ValueId y, layer.graph().Apply("avg_pool2d", {x}, PoolAttrs(layer)));
  return Activation{y, /*channels_last=*/true};
}

// `x` is [N, H, W, C], and the result has `shape`.
absl::StatusOr<Activation> AverageOverPixels(Graph& graph, ValueId x, const Shape& shape) {
  const Shape image = graph.spec(x).shape;
  const Attrs whole_image = {{"kernel_size", Ints{image[1], image[2]}},
                             {"stride", Ints{1, 1}},
                             {"padding", Ints{0, 0}},
                             {"count_include_pad", true}};
  LS_TRY_ASSIGN(const ValueId y, graph.Apply("avg_pool2d", {x}, whole_image));
  return Activation{graph.View(y, shape)};
}

absl::StatusOr<Activation> BuildGlobalAveragePool(LayerContext& layer) {
  LS_TRY_ASSIGN(const ValueId x, ImageInput(layer));
  const Shape shape = layer.input_shape();
  return AverageOverPixels(layer.graph(), x, {shape[0], shape[1]});
}

// Computes the mean as an average pool, by viewing the axis as the rows of an image one pixel wide.
absl::StatusOr<Activation> BuildMean(LayerContext& layer) {
  LS_TRY_ASSIGN(const int64_t axis, SampleAxis(layer, "dim"));
  LS_TRY_ASSIGN(const ValueId x, ToVisibleOrder(layer.graph(), layer.input()));
  Shape shape = layer.input_shape();
  const auto at = shape.begin() + axis;
  const Shape image = {NumElements({shape.begin(), at}), *at, 1,
                       NumElements({at + 1, shape.end()})};
  // A sample keeps at least one axis, or the next layer would take the batch for its features.
  if (layer.attrs().GetBool("keepdim") || shape.size() == 2) {
    *at = 1;
  } else {
    shape.erase(at);
  }
  return AverageOverPixels(layer.graph(), layer.graph().View(x, image), shape);
}

Params PoolParams(Param own) {
  using enum ParamType;
  return {Required("kernel_size", kIntPair, kSize),
          Optional("stride", kIntPair, kSize),
          {"padding", kIntPair, 0, kSizeOrZero},
          Flag("ceil_mode", false),
          std::move(own)};
}

}  // namespace

// Pooling before a ReLU gives the same values and gradients as pooling after it, and leaves the
// ReLU a fraction of the elements. The first ReLU no longer runs unless something else uses it.
absl::StatusOr<ValueId> ApplyMaxPool(Graph& graph, ValueId x, const Attrs& attrs) {
  const int producer = graph.value(graph.value(x).storage).producer;
  if (producer < 0 || graph.nodes()[producer].op != "relu")
    return graph.Apply("max_pool2d", {x}, attrs);
  const ValueId before = graph.View(graph.nodes()[producer].inputs[0], graph.spec(x).shape);
  LS_TRY_ASSIGN(const ValueId pooled, graph.Apply("max_pool2d", {before}, attrs));
  return graph.Apply("relu", {pooled});
}

void RegisterPoolingLayers(Registry& registry) {
  const auto add = [&](const char* name, Params params, decltype(LayerDef::build) build) {
    registry.Add(
        name,
        LayerDef{.params = std::move(params), .build = std::move(build), .keeps_range = true});
  };
  add("max_pool2d", PoolParams({"dilation", ParamType::kIntPair, 1, kSize}), BuildMaxPool);
  add("avg_pool2d", PoolParams(Flag("count_include_pad", true)), BuildAveragePool);
  add("global_avg_pool2d", {}, BuildGlobalAveragePool);
  add("mean", {Required("dim", ParamType::kInt), Flag("keepdim", false)}, BuildMean);
}

}  // namespace lockstep
