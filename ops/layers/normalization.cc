// The layer_norm, batch_norm1d and batch_norm2d layers.

#include "ops/layers/normalization.h"

#include "ops/layers/layer_helpers.h"
#include "ops/layers/layout.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

// Adds the first `count` of the parameters weight and bias to the layer and to `inputs`. Returns
// the op's attributes.
absl::StatusOr<Attrs> AddAffine(LayerContext& layer, const Shape& shape, int64_t count,
                                std::vector<ValueId>& inputs) {
  for (int64_t i = 0; i < count; ++i) {
    LS_TRY_ASSIGN(const ValueId parameter, i == 0
                                               ? layer.AddParameter("weight", shape, {.scale = 1})
                                               : layer.AddParameter("bias", shape, {.scale = 0}));
    inputs.push_back(layer.graph().View(parameter, {NumElements(shape)}));
  }
  return Attrs{{"eps", layer.attrs().Get("eps")}, {"affine_inputs", count}, {"fixed", false}};
}

absl::StatusOr<Activation> BuildLayerNorm(LayerContext& layer) {
  Graph& graph = layer.graph();
  const Attrs& settings = layer.attrs();
  const Shape shape = layer.input_shape();
  LS_TRY_ASSIGN(const Shape normalized, NormalizedShape(layer));
  if (NumElements(normalized) == 1)
    layer.IgnoreInput("it subtracts a single value from itself; remove that layer");
  LS_TRY_ASSIGN(const ValueId x, ToVisibleOrder(graph, layer.input()));
  std::vector<ValueId> inputs = {AsMatrix(graph, x, shape.size() - normalized.size())};
  int64_t affine = settings.GetBool("bias") ? 2 : 1;
  if (!settings.GetBool("elementwise_affine")) affine = 0;
  LS_TRY_ASSIGN(const Attrs attrs, AddAffine(layer, normalized, affine, inputs));
  LS_TRY_ASSIGN(const ValueId y, graph.Apply("layer_norm", inputs, attrs));
  return Activation{graph.View(y, shape)};
}

absl::StatusOr<std::vector<ValueId>> AddRunningStatistics(LayerContext& layer, int64_t channels) {
  std::vector<ValueId> state;
  if (!layer.attrs().GetBool("track_running_stats")) return state;
  LS_TRY_ASSIGN(state.emplace_back(), layer.AddState("running_mean", F32({channels}), 0));
  LS_TRY_ASSIGN(state.emplace_back(), layer.AddState("running_var", F32({channels}), 1));
  LS_TRY_ASSIGN(state.emplace_back(), layer.AddState("num_batches_tracked", {DType::kI64, {}}, 0));
  return state;
}

// Normalizes the matrix `x`, whose columns are channels.
absl::StatusOr<ValueId> NormalizeChannels(LayerContext& layer, ValueId x) {
  Graph& graph = layer.graph();
  const int64_t rows = graph.spec(x).shape[0];
  const int64_t channels = graph.spec(x).shape[1];
  const bool affine = layer.attrs().GetBool("affine");
  std::vector<ValueId> inputs = {x};
  LS_TRY_ASSIGN(const Attrs attrs, AddAffine(layer, {channels}, affine ? 2 : 0, inputs));
  LS_TRY_ASSIGN(const auto state, AddRunningStatistics(layer, channels));

  const bool frozen = layer.IsFrozen("running_mean") || layer.IsFrozen("running_var") ||
                      (affine && layer.IsFrozen("weight") && layer.IsFrozen("bias"));
  if (!state.empty() && (frozen || !layer.training())) {
    inputs.insert(inputs.end(), {state[0], state[1]});
    return graph.Apply("batch_norm", inputs, attrs.With("fixed", true));
  }
  layer.MixSamples(/*needs_several=*/rows == layer.input_shape()[0]);
  return NormalizeOverBatch(layer, std::move(inputs), attrs, state);
}

absl::StatusOr<Activation> BuildBatchNorm(LayerContext& layer, bool for_images) {
  Graph& graph = layer.graph();
  const Shape visible = layer.input_shape();
  if (for_images ? visible.size() != 4 : visible.size() > 3) {
    return Invalid("it needs ", for_images ? "[N, C, H, W]" : "[N, C] or [N, C, L]",
                   " but its input is ", FormatSampleShape(SampleOf(visible)), "; use batch_norm",
                   for_images ? "1d" : "2d", " or reshape the input");
  }
  LS_TRY(CheckGivenSize(layer, "num_features", visible[1]));
  LS_TRY_ASSIGN(const ValueId x, ToChannelsLast(graph, layer.input()));
  LS_TRY_ASSIGN(const ValueId y, NormalizeChannels(layer, AsMatrix(graph, x, visible.size() - 1)));
  return Activation{graph.View(y, graph.spec(x).shape), /*channels_last=*/visible.size() > 2};
}

}  // namespace

absl::StatusOr<ValueId> NormalizeOverBatch(LayerContext& layer, std::vector<ValueId> inputs,
                                           const Attrs& attrs, const std::vector<ValueId>& state) {
  Graph& graph = layer.graph();
  const ValueId x = inputs.front();
  const int64_t rows = graph.spec(x).shape[0];
  // Both ops' last two outputs are the mean and the variance of this rank's rows.
  LS_TRY_ASSIGN(const auto own, layer.spans_ranks() ? graph.AddNode("batch_moments", {x})
                                                    : graph.AddNode("batch_norm", inputs, attrs));
  LS_TRY_ASSIGN(const ValueId sums,
                graph.Apply("batch_norm_sums", {own.end() - 2, own.end()}, {{"rows", rows}}));
  if (!state.empty()) layer.UpdateEachStep("batch_norm_update", layer.attrs(), sums, state);
  if (!layer.spans_ranks()) return own[0];
  LS_TRY_ASSIGN(inputs.emplace_back(), graph.Apply("sum_over_ranks", {sums}));
  return graph.Apply("global_batch_norm", inputs, attrs);
}

void RegisterNormalizationLayers(Registry& registry) {
  using enum ParamType;
  const Param eps = {"eps", kFloat, 1e-5, kPositive};
  registry.Add("layer_norm", LayerDef{{Optional("normalized_shape", kInts, kSize), eps,
                                       Flag("elementwise_affine", true), Flag("bias", true)},
                                      BuildLayerNorm});
  const Params params = {Optional("num_features", kInt, kSize),
                         eps,
                         {"momentum", kFloat, 0.1, kZeroToOne},
                         Flag("affine", true),
                         Flag("track_running_stats", true)};
  for (const bool for_images : {false, true}) {
    registry.Add(for_images ? "batch_norm2d" : "batch_norm1d",
                 LayerDef{params, [=](LayerContext& l) { return BuildBatchNorm(l, for_images); }});
  }
}

}  // namespace lockstep
