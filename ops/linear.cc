// Matrix products. `transpose_a` and `transpose_b` say how the operands' matrices are stored.
//
//   matmul          a [M, K], b [K, N], optional bias [N] -> [M, N]
//   batched_matmul  a [B, M, K], b [B, K, N] -> [B, M, N]

#include "ops/op_helpers.h"

namespace lockstep {
namespace {

Attrs Transposing(bool a, bool b) { return {{"transpose_a", a}, {"transpose_b", b}}; }

absl::StatusOr<Specs> InferMatmul(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 2));
  LS_TRY(ExpectRank(in, 1, 2));
  const bool transpose_a = attrs.GetBool("transpose_a");
  const bool transpose_b = attrs.GetBool("transpose_b");
  const int64_t m = in[0].shape[transpose_a ? 1 : 0];
  const int64_t k = in[0].shape[transpose_a ? 0 : 1];
  const int64_t n = in[1].shape[transpose_b ? 0 : 1];
  Specs expected = {F32(in[0].shape), transpose_b ? F32({n, k}) : F32({k, n})};
  if (in.size() > 2) expected.push_back(F32({n}));
  LS_TRY(ExpectInputs(in, expected));
  return Specs{F32({m, n})};
}

absl::StatusOr<Specs> InferBatchedMatmul(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 3));
  LS_TRY(ExpectRank(in, 1, 3));
  LS_TRY(ExpectElements(in));
  const int64_t count = in[0].shape[0];
  const Specs matrices = {F32(SampleOf(in[0].shape)), F32(SampleOf(in[1].shape))};
  LS_TRY(ExpectInputs(in, {F32(in[0].shape), F32(Batched(count, matrices[1].shape))}));
  LS_TRY_ASSIGN(const Specs product, InferMatmul(matrices, attrs));
  return Specs{F32(Batched(count, product[0].shape))};
}

double MatmulFlops(const Specs& in, const Specs&, const Attrs& attrs) {
  const int64_t n = in[1].shape.rbegin()[attrs.GetBool("transpose_b") ? 1 : 0];
  return 2.0 * static_cast<double>(in[0].elements()) * static_cast<double>(n);
}

// The second operand's gradient is computed first. That operand is usually a weight, whose bucket
// can then be reduced sooner.
absl::Status MatmulGradient(Backward& back) {
  const ValueId a = back.input(0);
  const ValueId b = back.input(1);
  const ValueId dy = back.output_gradient();
  const bool ta = back.attrs().GetBool("transpose_a");
  const bool tb = back.attrs().GetBool("transpose_b");
  const char* const op = back.graph().spec(a).shape.size() == 2 ? "matmul" : "batched_matmul";
  LS_TRY(back.Derive(2, "sum_rows", {dy}));
  LS_TRY(tb ? back.Derive(1, op, {dy, a}, Transposing(true, ta))
            : back.Derive(1, op, {a, dy}, Transposing(!ta, false)));
  return ta ? back.Derive(0, op, {b, dy}, Transposing(tb, true))
            : back.Derive(0, op, {dy, b}, Transposing(false, !tb));
}

}  // namespace

void RegisterLinearOps(Registry& registry) {
  registry.Add("matmul", Rounding(OpDef{.infer = InferMatmul,
                                        .gradient = MatmulGradient,
                                        .flops = MatmulFlops,
                                        .adds_in_place = true}));
  registry.Add("batched_matmul",
               Rounding(OpDef{
                   .infer = InferBatchedMatmul, .gradient = MatmulGradient, .flops = MatmulFlops}));
}

}  // namespace lockstep
