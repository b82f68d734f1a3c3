// A loss op returns sums, never means. The ranks add them up and divide once.
//
//   cross_entropy                    logits [N, P, C], int32 classes [N, P] -> gradient, LossTotals
//   mse, l1, huber, bce_with_logits  predictions [N, P], targets [N, P] -> gradient, LossTotals
//   sum_losses                       losses [N, 1] -> gradient, LossTotals
//
// The gradient is that of the summed loss, and is left out unless the attribute `gradient` is set.
// cross_entropy may have a `weight` for each class. bce_with_logits may have a list `pos_weight`,
// whose numbers take turns along a row, each for `pos_weight_run` elements.
//
// Evaluation also takes a Tally for each class or column, as TallyOps describes:
//
//   tally_classes  logits [N, P, C], int32 classes [N, P] -> float64 [C, 4]
//   tally_columns  predictions [N, C, P], targets [N, C, P] -> float64 [C, 4]

#include "core/model/loss_totals.h"
#include "ops/chunked_head.h"
#include "ops/op_helpers.h"

namespace lockstep {
namespace {

Specs LossOutputs(const TensorSpec& predictions, const Attrs& attrs) {
  const TensorSpec totals = {DType::kF64, {LossTotals::kCount}};
  return attrs.GetBool("gradient") ? Specs{predictions, totals} : Specs{totals};
}

absl::Status ExpectLogitsAndClasses(const Specs& in) {
  LS_TRY(ExpectRank(in, 0, 3));
  const Shape& shape = in[0].shape;
  return ExpectInputs(in, {F32(shape), {DType::kI32, {shape[0], shape[1]}}});
}

absl::StatusOr<Specs> InferCrossEntropy(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectLogitsAndClasses(in));
  if (attrs.Has("weight") && std::ssize(attrs.GetFloats("weight")) != in[0].shape[2]) {
    return Invalid("weight needs a number for each of the model's ", in[0].shape[2],
                   " classes, but has ", attrs.GetFloats("weight").size());
  }
  return LossOutputs(in[0], attrs);
}

absl::StatusOr<Specs> InferPointwise(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 2));
  LS_TRY(ExpectInputs(in, Specs(2, F32(in[0].shape))));
  return LossOutputs(in[0], attrs);
}

absl::StatusOr<Specs> InferSumOfLosses(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 0, 2));
  LS_TRY(ExpectInputs(in, {F32({in[0].shape[0], 1})}));
  return LossOutputs(in[0], attrs);
}

absl::StatusOr<Specs> InferClassTallies(const Specs& in, const Attrs& /*attrs*/) {
  LS_TRY(ExpectLogitsAndClasses(in));
  return Specs{{DType::kF64, {in[0].shape[2], Tally::kCount}}};
}

absl::StatusOr<Specs> InferColumnTallies(const Specs& in, const Attrs& /*attrs*/) {
  LS_TRY(ExpectRank(in, 0, 3));
  LS_TRY(ExpectInputs(in, Specs(2, F32(in[0].shape))));
  return Specs{{DType::kF64, {in[0].shape[1], Tally::kCount}}};
}

// The gradient may be bf16. The logits may be so only in a large head, where their size matters.
Autocast CrossEntropyAutocast(const Attrs& attrs) {
  return {attrs.Has(kIsChunk) ? 1U : 0U, attrs.GetBool("gradient") ? 1U : 0U};
}

}  // namespace

void RegisterLossOps(Registry& registry) {
  registry.Add(
      "cross_entropy",
      OpDef{.infer = InferCrossEntropy, .may_overwrite = {0}, .autocast = CrossEntropyAutocast});
  RegisterChunkedHeadOp(registry);
  for (const char* op : {"mse", "l1", "huber", "bce_with_logits"})
    registry.Add(op, OpDef{InferPointwise, nullptr, {0}});
  registry.Add("sum_losses", OpDef{InferSumOfLosses, nullptr, {0}});
  registry.Add("tally_classes", OpDef{InferClassTallies});
  registry.Add("tally_columns", OpDef{InferColumnTallies});
}

}  // namespace lockstep
