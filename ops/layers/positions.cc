// The position_embedding layer, and the rotary positions of the attention layer.

#include "ops/layers/positions.h"

#include <cmath>

#include "ops/layers/layer_helpers.h"

namespace lockstep {
namespace {

// Layers with the same frequencies share their rotations.
absl::StatusOr<ValueId> FindRotations(LayerContext& layer, int64_t length,
                                      const Floats& frequencies) {
  const Attrs attrs = {{"length", length}, {"frequencies", frequencies}};
  for (const Node& node : layer.graph().nodes()) {
    if (node.op == "rotations" && node.attrs.entries() == attrs.entries()) return node.outputs[0];
  }
  std::vector<ValueId> inputs;
  if (const std::optional<ValueId> ids = layer.FindField(kPositionIds)) inputs.push_back(*ids);
  return layer.graph().Apply("rotations", inputs, attrs);
}

absl::StatusOr<ValueId> AddPositions(LayerContext& layer, ValueId x, ValueId table) {
  Graph& graph = layer.graph();
  const std::optional<ValueId> ids = layer.FindField(kPositionIds);
  if (!ids) return graph.Apply("add_positions", {x, table});
  const Shape shape = graph.spec(x).shape;
  if (graph.spec(*ids).shape != Shape{shape[0], shape[1]})
    return Invalid("its sequences have another length than the data's position ids");
  LS_TRY_ASSIGN(const ValueId rows,
                graph.Apply("embedding", {graph.View(*ids, {shape[0] * shape[1]}), table},
                            {{"num_embeddings", graph.spec(table).shape[0]}}));
  return graph.Apply("add", {x, graph.View(rows, shape)});
}

absl::StatusOr<Activation> BuildPositionEmbedding(LayerContext& layer) {
  LS_TRY_ASSIGN(const ValueId x, SequenceInput(layer));
  const Shape shape = layer.input_shape();
  LS_TRY(CheckGivenSize(layer, "embedding_dim", shape[2]));
  int64_t rows = shape[1];
  if (layer.attrs().Has("num_embeddings")) {
    rows = layer.attrs().GetInt("num_embeddings");
  } else if (const std::optional<Shape> trained = layer.TrainedShape("weight");
             trained && !trained->empty()) {
    rows = trained->front();
  }
  if (rows < shape[1]) {
    return Invalid("it knows ", rows, " positions but the sequences have ", shape[1],
                   "; shorten them, or raise num_embeddings (for gpt2, n_positions)");
  }
  layer.LimitPositions(rows);
  LS_TRY_ASSIGN(const ValueId table,
                layer.AddParameter("weight", {rows, shape[2]}, {Initializer::Kind::kNormal, 1}));
  LS_TRY_ASSIGN(const ValueId y, AddPositions(layer, x, table));
  return Activation{y};
}

}  // namespace

Floats RotaryFrequencies(int64_t head_dim, double theta) {
  const int64_t pairs = head_dim / 2;
  Floats frequencies(pairs);
  for (int64_t i = 0; i < pairs; ++i) {
    const float exponent = static_cast<float>(i) / static_cast<float>(pairs);
    frequencies[i] = 1 / std::pow(static_cast<float>(theta), exponent);
  }
  return frequencies;
}

absl::StatusOr<ValueId> Rotate(LayerContext& layer, ValueId x, const Floats& frequencies) {
  LS_TRY_ASSIGN(const ValueId rotations,
                FindRotations(layer, layer.graph().spec(x).shape[1], frequencies));
  return layer.graph().Apply("rope", {x, rotations}, {{"inverse", false}});
}

void RegisterPositionLayer(Registry& registry) {
  using enum ParamType;
  registry.Add("position_embedding", LayerDef{{Optional("num_embeddings", kInt, kSize),
                                               Optional("embedding_dim", kInt, kSize)},
                                              BuildPositionEmbedding});
}

}  // namespace lockstep
