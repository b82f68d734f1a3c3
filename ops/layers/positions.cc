// The position_embedding layer. Rotary positions are part of the attention layer.

#include "ops/layers/layer_helpers.h"

namespace lockstep {
namespace {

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
  LS_TRY_ASSIGN(const ValueId y, layer.graph().Apply("add_positions", {x, table}));
  return Activation{y};
}

}  // namespace

void RegisterPositionLayer(Registry& registry) {
  using enum ParamType;
  registry.Add("position_embedding", LayerDef{{Optional("num_embeddings", kInt, kSize),
                                               Optional("embedding_dim", kInt, kSize)},
                                              BuildPositionEmbedding});
}

}  // namespace lockstep
