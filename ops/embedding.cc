// Ids are int32 and in range. Attributes: `num_embeddings`, and perhaps a non-negative
// `padding_idx`, whose row gets no gradient.
//
//   embedding       ids [N], table [V, D] -> [N, D]
//   embedding_grad  ids [N], dy [N, D] -> [V, D]

#include "ops/family.h"

namespace lockstep {
namespace {

enum class Direction { kForward, kBackward };

auto InferLookup(Direction direction) {
  return [direction](const Specs& in, const Attrs& attrs) -> absl::StatusOr<Specs> {
    LS_TRY(ExpectRank(in, 0, 1));
    LS_TRY(ExpectRank(in, 1, 2));
    TensorSpec given = F32({attrs.GetInt("num_embeddings"), in[1].shape[1]});
    TensorSpec result = F32({in[0].shape[0], in[1].shape[1]});
    if (direction == Direction::kBackward) std::swap(given, result);
    LS_TRY(ExpectInputs(in, {{DType::kI32, in[0].shape}, given}));
    return Specs{result};
  };
}

absl::Status EmbeddingGradient(Backward& b) {
  return b.Derive(1, "embedding_grad", {b.input(0), b.output_gradient()}, b.attrs());
}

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

void RegisterEmbedding(Registry& registry) {
  using enum ParamType;
  registry.Add("embedding", OpDef{InferLookup(Direction::kForward), EmbeddingGradient});
  registry.Add("embedding_grad", OpDef{InferLookup(Direction::kBackward)});
  registry.Add("embedding", LayerDef{.params = {Required("num_embeddings", kInt, kSize),
                                                Required("embedding_dim", kInt, kSize),
                                                Optional("padding_idx", kInt)},
                                     .build = BuildEmbedding,
                                     .takes = LayerDef::Takes::kIds});
}

}  // namespace lockstep
