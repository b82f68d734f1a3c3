//   dropout  x [N, ...], DrawPosition -> y; attributes `p` and `layer`
//
// The mask is a function of the position, so the gradient draws it again rather than keep it.

#include "ops/family.h"

namespace lockstep {
namespace {

absl::StatusOr<Specs> InferDropout(const Specs& in, const Attrs&) {
  LS_TRY(ExpectRank(in, 1, 1));
  if (in[0].shape.empty()) return Invalid("input 0 must have a batch axis");
  LS_TRY(ExpectInputs(in, {F32(in[0].shape), {DType::kI64, {3}}}));
  return Specs{in[0]};
}

absl::Status DropoutGradient(Backward& b) {
  return b.Derive(0, "dropout", {b.output_gradient(), b.input(1)}, b.attrs());
}

absl::StatusOr<Activation> BuildDropout(LayerContext& layer) {
  Activation activation = layer.input();
  if (!layer.training() || layer.attrs().GetFloat("p") == 0) return activation;
  LS_TRY_ASSIGN(activation.value,
                layer.graph().Apply("dropout", {activation.value, layer.draw_position()},
                                    layer.attrs().With("layer", layer.index())));
  return activation;
}

}  // namespace

void RegisterDropout(Registry& registry) {
  registry.Add("dropout", OpDef{InferDropout, DropoutGradient, {0}});
  registry.Add("dropout", LayerDef{{{"p", ParamType::kFloat, 0.5, kZeroToOne}}, BuildDropout});
}

}  // namespace lockstep
