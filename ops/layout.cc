// Ops that only move elements.
//
//   transpose      [N, A, B] -> [N, B, A]
//   concat_columns [R, C1], [R, C2], ... -> [R, C1 + C2 + ...]
//   slice_columns  [R, C] -> [R, end - begin]
//   look_up_levels uint8 levels [N, G, P], table [G, 256] -> [N, G, P], which is table[g][level]

#include "ops/op_helpers.h"

namespace lockstep {
namespace {

absl::StatusOr<Specs> InferTranspose(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 3));
  const Shape& shape = in[0].shape;
  LS_TRY(ExpectInputs(in, {F32(shape)}));
  return Specs{F32({shape[0], shape[2], shape[1]})};
}

absl::Status TransposeGradient(Backward& b) {
  return b.Derive(0, "transpose", {b.output_gradient()});
}

absl::StatusOr<Specs> InferConcat(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 2));
  Shape shape = {in[0].shape[0], 0};
  Specs expected;
  for (size_t i = 0; i < in.size(); ++i) {
    LS_TRY(ExpectRank(in, i, 2));
    expected.push_back(F32({shape[0], in[i].shape[1]}));
    shape[1] += in[i].shape[1];
  }
  LS_TRY(ExpectInputs(in, expected));
  return Specs{F32(shape)};
}

absl::Status ConcatGradient(Backward& b) {
  int64_t begin = 0;
  for (size_t i = 0; i < b.num_inputs(); ++i) {
    const int64_t end = begin + b.graph().spec(b.input(i)).shape[1];
    LS_TRY(b.Derive(i, "slice_columns", {b.output_gradient()}, {{"begin", begin}, {"end", end}}));
    begin = end;
  }
  return absl::OkStatus();
}

absl::StatusOr<Specs> InferSlice(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 2));
  LS_TRY(ExpectInputs(in, {F32(in[0].shape)}));
  const int64_t begin = attrs.GetInt("begin");
  const int64_t end = attrs.GetInt("end");
  if (begin < 0 || end < begin || end > in[0].shape[1]) return Invalid("the slice is out of range");
  return Specs{F32({in[0].shape[0], end - begin})};
}

absl::StatusOr<Specs> InferLookUpLevels(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 3));
  const Shape& shape = in[0].shape;
  LS_TRY(ExpectInputs(in, {{DType::kU8, shape}, F32({shape[1], UINT8_MAX + 1})}));
  return Specs{F32(shape)};
}

}  // namespace

void RegisterLayoutOps(Registry& registry) {
  registry.Add("transpose", Following(OpDef{InferTranspose, TransposeGradient}));
  registry.Add("concat_columns", Following(OpDef{InferConcat, ConcatGradient}, SIZE_MAX));
  registry.Add("slice_columns", Following(OpDef{InferSlice}));
  registry.Add("look_up_levels", OpDef{InferLookUpLevels});
}

}  // namespace lockstep
