// Both add in fixed blocks, so their results do not depend on the number of threads.
//
//   sum_rows     [R, C] -> [C]
//   sum_squares  [N] -> float64 [1]

#include "ops/family.h"

namespace lockstep {
namespace {

absl::StatusOr<Specs> InferSumRows(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 2));
  LS_TRY(ExpectInputs(in, {F32(in[0].shape)}));
  return Specs{F32({in[0].shape[1]})};
}

absl::StatusOr<Specs> InferSumSquares(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 1));
  LS_TRY(ExpectInputs(in, {F32(in[0].shape)}));
  return Specs{{DType::kF64, {1}}};
}

}  // namespace

void RegisterSums(Registry& registry) {
  registry.Add("sum_rows", OpDef{InferSumRows});
  registry.Add("sum_squares", OpDef{InferSumSquares});
  registry.Add(SumOps::kName, SumOps{.add = "add", .sum_squares = "sum_squares"});
}

}  // namespace lockstep
