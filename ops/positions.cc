// Ops that tell a sequence's positions apart.
//
//   add_positions       x [N, L, D], table [P, D] -> x plus the table's first L rows
//   add_positions_grad  dy [N, L, D] -> [P, D], where P is the attribute `rows`
//   rope                x [N, L, H D] -> y. In each head, it turns features i and i + D / 2 by the
//                       position times `theta` ^ (-2 i / D). D is `head_dim`; `inverse` turns back
//
// As in transformers, the power, the frequency and the angle are each rounded to float32.

#include <algorithm>

#include "ops/family.h"

namespace lockstep {
namespace {

absl::StatusOr<Specs> InferAdd(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 3));
  LS_TRY(ExpectRank(in, 1, 2));
  const Shape& shape = in[0].shape;
  LS_TRY(ExpectInputs(in, {F32(shape), F32({std::max(shape[1], in[1].shape[0]), shape[2]})}));
  return Specs{in[0]};
}

absl::StatusOr<Specs> InferTableGradient(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 3));
  LS_TRY(ExpectInputs(in, {F32(in[0].shape)}));
  if (attrs.GetInt("rows") < in[0].shape[1]) return Invalid("the table is shorter than the input");
  return Specs{F32({attrs.GetInt("rows"), in[0].shape[2]})};
}

absl::Status AddGradient(Backward& b) {
  b.Set(0, b.output_gradient());
  const Attrs attrs = {{"rows", b.graph().spec(b.input(1)).shape[0]}};
  return b.Derive(1, "add_positions_grad", {b.output_gradient()}, attrs);
}

absl::StatusOr<Specs> InferRope(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 3));
  LS_TRY(ExpectInputs(in, {F32(in[0].shape)}));
  const int64_t head_dim = attrs.GetInt("head_dim");
  if (head_dim < 2 || head_dim % 2 != 0 || in[0].shape[2] % head_dim != 0) {
    return Invalid("head_dim must be even, and divide the last axis");
  }
  return Specs{in[0]};
}

absl::Status RopeGradient(Backward& b) {
  return b.Derive(0, "rope", {b.output_gradient()},
                  b.attrs().With("inverse", !b.attrs().GetBool("inverse")));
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
  LS_TRY_ASSIGN(const ValueId y, layer.graph().Apply("add_positions", {x, table}));
  return Activation{y};
}

}  // namespace

void RegisterPositions(Registry& registry) {
  using enum ParamType;
  registry.Add("add_positions", OpDef{InferAdd, AddGradient, {0}});
  registry.Add("add_positions_grad", OpDef{InferTableGradient});
  registry.Add("rope", OpDef{InferRope, RopeGradient, {0}});
  registry.Add("position_embedding", LayerDef{{Optional("num_embeddings", kInt, kSize),
                                               Optional("embedding_dim", kInt, kSize)},
                                              BuildPositionEmbedding});
}

}  // namespace lockstep
