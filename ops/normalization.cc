// x is [R, C]; scale and shift are [C]. Batch norm takes statistics of each column and layer norm
// of each row; variances are biased. Attributes: `eps`; `affine_inputs`, which is 0, 1 (scale) or
// 2 (scale and shift); and `fixed`, which makes the statistics inputs rather than outputs.
//
//   batch_norm, layer_norm  x, affine inputs -> y, mean, variance
//                           when fixed: x, affine inputs, mean, variance -> y
//   <norm>_grad             dy, x, mean, variance, scale if any -> dx, affine inputs' gradients
//   batch_norm_sums         mean, variance -> float64 [1 + 2C]: `rows`, sums, sums of squares
//   batch_norm_update       sums, running mean, running variance, int64 counter -> the last three
//
// Batch norm over the rows of all ranks is cut in two each way, around a sum_over_ranks:
//
//   batch_moments           x -> mean, variance
//   global_batch_norm       x, affine inputs, all ranks' batch_norm_sums -> y, mean, variance
//   batch_norm_grad_sums    dy, x, mean, variance -> float64 [1 + 2C], affine inputs' gradients;
//                           the first holds R, and the column sums of dy and of dy * normalized x
//   global_batch_norm_grad  dy, x, mean, variance, all ranks' batch_norm_grad_sums, scale if any
//                           -> dx

#include "ops/op_helpers.h"

namespace lockstep {
namespace {

// The axis of x that indexes the statistics.
constexpr size_t kPerRow = 0;
constexpr size_t kPerColumn = 1;

struct NormSpecs {
  TensorSpec x;
  Specs affine;
  Specs statistics;
};

absl::StatusOr<NormSpecs> NormSpecsFor(const Specs& in, const Attrs& attrs,
                                       size_t statistics_axis) {
  LS_TRY(ExpectRank(in, 0, 2));
  const Shape& shape = in[0].shape;
  return NormSpecs{F32(shape), Specs(attrs.GetInt("affine_inputs"), F32({shape[1]})),
                   Specs(2, F32({shape[statistics_axis]}))};
}

absl::Status NormGradient(Backward& b, const std::string& gradient_op) {
  const size_t affine = b.attrs().GetInt("affine_inputs");
  std::vector<ValueId> inputs = {b.output_gradient(), b.input(0)};
  for (const size_t i : {1, 2}) {
    inputs.push_back(b.attrs().GetBool("fixed") ? b.input(affine + i) : b.output(i));
  }
  if (affine > 0) inputs.push_back(b.input(1));
  LS_TRY_ASSIGN(const auto gradients, b.graph().AddNode(gradient_op, inputs, b.attrs()));
  for (size_t i = 0; i < gradients.size(); ++i) b.Set(i, gradients[i]);
  return absl::OkStatus();
}

void RegisterNormOps(Registry& registry, const std::string& name, size_t axis) {
  const auto infer = [axis](const Specs& in, const Attrs& attrs) -> absl::StatusOr<Specs> {
    LS_TRY_ASSIGN(const NormSpecs s, NormSpecsFor(in, attrs, axis));
    const bool fixed = attrs.GetBool("fixed");
    LS_TRY(ExpectInputs(in, Join({{s.x}, s.affine, fixed ? s.statistics : Specs{}})));
    return Join({{s.x}, fixed ? Specs{} : s.statistics});
  };
  const auto infer_gradient = [axis](const Specs& in, const Attrs& attrs) -> absl::StatusOr<Specs> {
    LS_TRY_ASSIGN(const NormSpecs s, NormSpecsFor(in, attrs, axis));
    const Specs scale = s.affine.empty() ? Specs{} : Specs{s.affine[0]};
    LS_TRY(ExpectInputs(in, Join({{s.x, s.x}, s.statistics, scale})));
    return Join({{s.x}, s.affine});
  };
  const auto gradient = [name](Backward& b) { return NormGradient(b, name + "_grad"); };
  registry.Add(name, Cheap(Following(OpDef{infer, gradient})));
  registry.Add(name + "_grad", Following(OpDef{infer_gradient}, 2));
}

TensorSpec SumsSpec(const TensorSpec& mean) { return {DType::kF64, {1 + 2 * mean.shape[0]}}; }

absl::StatusOr<Specs> InferSums(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 1));
  LS_TRY(ExpectInputs(in, Specs(2, F32(in[0].shape))));
  return Specs{SumsSpec(in[0])};
}

absl::StatusOr<Specs> InferUpdate(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 1, 1));
  Specs state = {F32(in[1].shape), F32(in[1].shape), {DType::kI64, {}}};
  LS_TRY(ExpectInputs(in, Join({{SumsSpec(in[1])}, state})));
  return state;
}

absl::StatusOr<Specs> InferBatchMoments(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 2));
  LS_TRY(ExpectInputs(in, {F32(in[0].shape)}));
  return Specs(2, F32({in[0].shape[1]}));
}

absl::StatusOr<Specs> InferGlobalNorm(const Specs& in, const Attrs& attrs) {
  LS_TRY_ASSIGN(const NormSpecs s, NormSpecsFor(in, attrs, kPerColumn));
  LS_TRY(ExpectInputs(in, Join({{s.x}, s.affine, {SumsSpec(s.statistics[0])}})));
  return Join({{s.x}, s.statistics});
}

absl::StatusOr<Specs> InferGradientSums(const Specs& in, const Attrs& attrs) {
  LS_TRY_ASSIGN(const NormSpecs s, NormSpecsFor(in, attrs, kPerColumn));
  LS_TRY(ExpectInputs(in, Join({{s.x, s.x}, s.statistics})));
  return Join({{SumsSpec(s.statistics[0])}, s.affine});
}

absl::StatusOr<Specs> InferGlobalNormGradient(const Specs& in, const Attrs& attrs) {
  LS_TRY_ASSIGN(const NormSpecs s, NormSpecsFor(in, attrs, kPerColumn));
  const Specs scale = s.affine.empty() ? Specs{} : Specs{s.affine[0]};
  LS_TRY(ExpectInputs(in, Join({{s.x, s.x}, s.statistics, {SumsSpec(s.statistics[0])}, scale})));
  return Specs{s.x};
}

// dx includes the effect of x on the statistics, which is why batch_moments is detached.
absl::Status GlobalNormGradient(Backward& b) {
  std::vector<ValueId> inputs = {b.output_gradient(), b.input(0), b.output(1), b.output(2)};
  LS_TRY_ASSIGN(const auto own, b.graph().AddNode("batch_norm_grad_sums", inputs, b.attrs()));
  for (size_t i = 1; i < own.size(); ++i) b.Set(i, own[i]);
  LS_TRY_ASSIGN(inputs.emplace_back(), b.graph().Apply("sum_over_ranks", {own[0]}));
  if (own.size() > 1) inputs.push_back(b.input(1));
  return b.Derive(0, "global_batch_norm_grad", inputs, b.attrs());
}

}  // namespace

void RegisterNormalizationOps(Registry& registry) {
  RegisterNormOps(registry, "batch_norm", kPerColumn);
  RegisterNormOps(registry, "layer_norm", kPerRow);
  registry.Add("batch_norm_sums", OpDef{InferSums});
  registry.Add("batch_norm_update", OpDef{InferUpdate});
  registry.Add("batch_moments",
               Following(OpDef{.infer = InferBatchMoments, .detaches = true}, 1, 0));
  registry.Add("global_batch_norm", Following(OpDef{InferGlobalNorm, GlobalNormGradient}));
  registry.Add("batch_norm_grad_sums", Following(OpDef{InferGradientSums}, 2, 0));
  registry.Add("global_batch_norm_grad",
               Following(OpDef{.infer = InferGlobalNormGradient, .may_overwrite = {0}}, 2));
}

}  // namespace lockstep
