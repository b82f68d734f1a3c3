// x is [R, C], and a row's factor is 1 / sqrt(its mean square + `eps`).
//
//   rms_norm              x, optional weight [C] -> y, factors [R]
//   rms_norm_grad         dy, x, factors, the weight if any -> dx
//   rms_norm_grad_weight  dy, x, factors -> [C]

#include "ops/op_helpers.h"

namespace lockstep {
namespace {

absl::StatusOr<Specs> InferRmsNorm(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 0, 2));
  const Shape& shape = in[0].shape;
  LS_TRY(ExpectInputs(in, Join({{F32(shape)}, Specs(in.size() > 1 ? 1 : 0, F32({shape[1]}))})));
  return Specs{in[0], F32({shape[0]})};
}

auto InferRmsNormGradient(bool of_weight) {
  return [of_weight](const Specs& in, const Attrs&) -> absl::StatusOr<Specs> {
    LS_TRY(ExpectRank(in, 0, 2));
    const Shape& shape = in[0].shape;
    Specs expected = {F32(shape), F32(shape), F32({shape[0]})};
    if (!of_weight && in.size() > 3) expected.push_back(F32({shape[1]}));
    LS_TRY(ExpectInputs(in, expected));
    return Specs{of_weight ? F32({shape[1]}) : in[0]};
  };
}

absl::Status RmsNormGradient(Backward& b) {
  std::vector<ValueId> inputs = {b.output_gradient(), b.input(0), b.output(1)};
  LS_TRY(b.Derive(1, "rms_norm_grad_weight", inputs));
  if (b.num_inputs() > 1) inputs.push_back(b.input(1));
  return b.Derive(0, "rms_norm_grad", inputs);
}

}  // namespace

void RegisterRmsNormOps(Registry& registry) {
  registry.Add("rms_norm", Cheap(Following(OpDef{InferRmsNorm, RmsNormGradient})));
  registry.Add("rms_norm_grad",
               Following(OpDef{InferRmsNormGradient(/*of_weight=*/false), nullptr, {0}}, 2));
  registry.Add("rms_norm_grad_weight",
               Following(OpDef{InferRmsNormGradient(/*of_weight=*/true)}, 2, 0));
}

}  // namespace lockstep
