// Ops that tell a sequence's positions apart.
//
//   add_positions       x [N, L, D], table [P, D] -> x plus the table's first L rows
//   add_positions_grad  dy [N, L, D] -> [P, D], where P is the attribute `rows`
//   rotations           optional int32 positions [N, L] -> [N, L, D]: the cosines and then the
//   sines
//                       of each position times the D / 2 `frequencies`. Without the input, the
//                       positions are [1, `length`] and count from 0
//   rope                x [N, L, H D], rotations [N or 1, L, D] -> y. In each head, it turns
//                       features i and i + D / 2 by angle i, or back if `inverse`
//
// As in transformers, the frequency and the angle are each rounded to float32.

#include <algorithm>

#include "ops/op_helpers.h"

namespace lockstep {
namespace {

absl::StatusOr<Specs> InferAddPositions(const Specs& in, const Attrs&) {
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

absl::Status AddPositionsGradient(Backward& b) {
  b.Set(0, b.output_gradient());
  const Attrs attrs = {{"rows", b.graph().spec(b.input(1)).shape[0]}};
  return b.Derive(1, "add_positions_grad", {b.output_gradient()}, attrs);
}

absl::StatusOr<Specs> InferRotations(const Specs& in, const Attrs& attrs) {
  if (in.empty() && !attrs.Has("length")) return Invalid("it needs positions or a length");
  const int64_t width = 2 * std::ssize(attrs.GetFloats("frequencies"));
  if (in.empty()) return Specs{F32({1, attrs.GetInt("length"), width})};
  LS_TRY(ExpectRank(in, 0, 2));
  LS_TRY(ExpectInputs(in, {{DType::kI32, in[0].shape}}));
  return Specs{F32({in[0].shape[0], in[0].shape[1], width})};
}

absl::StatusOr<Specs> InferRope(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 3));
  LS_TRY(ExpectRank(in, 1, 3));
  const Shape& shape = in[0].shape;
  const int64_t head_dim = in[1].shape[2];
  LS_TRY(ExpectInputs(in,
                      {F32(shape), F32({in[1].shape[0] == 1 ? 1 : shape[0], shape[1], head_dim})}));
  if (head_dim < 2 || head_dim % 2 != 0 || shape[2] % head_dim != 0) {
    return Invalid("the rotations' width must be even, and divide the last axis");
  }
  return Specs{in[0]};
}

absl::Status RopeGradient(Backward& b) {
  return b.Derive(0, "rope", {b.output_gradient(), b.input(1)},
                  b.attrs().With("inverse", !b.attrs().GetBool("inverse")));
}

}  // namespace

void RegisterPositionOps(Registry& registry) {
  // The sum stays float32, because it starts a residual stream.
  registry.Add("add_positions",
               Following(OpDef{InferAddPositions, AddPositionsGradient, {0}}, 1, 0));
  registry.Add("add_positions_grad", Following(OpDef{InferTableGradient}, 1, 0));
  registry.Add("rotations", OpDef{InferRotations});
  registry.Add("rope", Following(OpDef{InferRope, RopeGradient, {0}}));
}

}  // namespace lockstep
