#include "ops/layers/layer_helpers.h"

namespace lockstep {
namespace {

absl::StatusOr<Activation> BuildEmbedding(LayerContext& layer) {
  Graph& graph = layer.graph();
  Attrs attrs = layer.attrs();
  const int64_t rows = attrs.GetInt("num_embeddings");
  const int64_t width = attrs.GetInt("embedding_dim");
  Initializer init = {Initializer::Kind::kNormal, 1};
  if (attrs.Has("padding_idx")) {
    const int64_t row = attrs.GetInt("padding_idx");
    if (row < -rows || row >= rows) {
      return Invalid("padding_idx is ", row, "; choose a row from 0 to ", rows - 1);
    }
    init.zero_row = row < 0 ? row + rows : row;
    attrs.Set("padding_idx", *init.zero_row);
  }
  layer.LimitIds(rows, absl::StrCat("layer '", layer.name(), "' takes whole numbers from 0 to ",
                                    rows - 1, "; fix the sample or raise num_embeddings"));

  Shape shape = layer.input_shape();
  const ValueId ids = graph.View(layer.input().value, {NumElements(shape)});
  LS_TRY_ASSIGN(const ValueId table, layer.AddParameter("weight", {rows, width}, init));
  LS_TRY_ASSIGN(const ValueId y, graph.Apply("embedding", {ids, table}, attrs));
  shape.push_back(width);
  return Activation{graph.View(y, shape)};
}

}  // namespace

void RegisterEmbeddingLayer(Registry& registry) {
  using enum ParamType;
  registry.Add("embedding", LayerDef{.params = {Required("num_embeddings", kInt, kSize),
                                                Required("embedding_dim", kInt, kSize),
                                                Optional("padding_idx", kInt)},
                                     .build = BuildEmbedding,
                                     .takes = LayerDef::Takes::kIds});
}

}  // namespace lockstep
