// Elementwise ops, whose operands all have one shape. The formulas are in elementwise_math.inc.
//
//   relu, gelu, gelu_tanh, silu, tanh, sigmoid  x -> y
//   <activation>_grad                           dy, kept -> dx; `kept` is x or y, as listed below
//   add, mul                                    a, b -> c; add takes float64 too
//   affine                                      x -> x times `factor`, plus `offset`
//   cast                                        float32 -> bf16, or bf16 -> float32

#include "ops/op_helpers.h"

namespace lockstep {
namespace {

auto InferSameShapes(size_t operands) {
  return [operands](const Specs& in, const Attrs&) -> absl::StatusOr<Specs> {
    const TensorSpec spec = F32(in.empty() ? Shape{} : in[0].shape);
    LS_TRY(ExpectInputs(in, Specs(operands, spec)));
    return Specs{spec};
  };
}

absl::StatusOr<Specs> InferAdd(const Specs& in, const Attrs& attrs) {
  if (in.size() == 2 && in[0] == in[1] && in[0].dtype == DType::kF64) return Specs{in[0]};
  return InferSameShapes(2)(in, attrs);
}

absl::StatusOr<Specs> InferCast(const Specs& in, const Attrs& attrs) {
  if (in.size() == 1 && in[0].dtype == DType::kBF16) return Specs{F32(in[0].shape)};
  LS_TRY(InferSameShapes(1)(in, attrs).status());
  return Specs{{DType::kBF16, in[0].shape}};
}

absl::Status AddGradient(Backward& b) {
  b.Set(0, b.output_gradient());
  b.Set(1, b.output_gradient());
  return absl::OkStatus();
}

absl::Status MulGradient(Backward& b) {
  LS_TRY(b.Derive(0, "mul", {b.output_gradient(), b.input(1)}));
  return b.Derive(1, "mul", {b.output_gradient(), b.input(0)});
}

absl::Status AffineGradient(Backward& b) {
  return b.Derive(0, "affine", {b.output_gradient()}, b.attrs().With("offset", 0.0));
}

// Which value an activation keeps for its gradient. Keeping the output lets it run in place.
enum class Keeps { kInput, kOutput };

void RegisterActivationOps(Registry& registry, const std::string& name, Keeps keeps) {
  const auto gradient = [name, keeps](Backward& b) {
    return b.Derive(0, name + "_grad",
                    {b.output_gradient(), keeps == Keeps::kInput ? b.input(0) : b.output()});
  };
  registry.Add(name, Cheap(Following(OpDef{InferSameShapes(1), gradient, {0}})));
  registry.Add(name + "_grad", Following(OpDef{InferSameShapes(2), nullptr, {0, 1}}, 2));
}

}  // namespace

void RegisterElementwiseOps(Registry& registry) {
  for (const char* name : {"relu", "tanh", "sigmoid"}) {
    RegisterActivationOps(registry, name, Keeps::kOutput);
  }
  for (const char* name : {"gelu", "gelu_tanh", "silu"}) {
    RegisterActivationOps(registry, name, Keeps::kInput);
  }
  registry.Add("add", Following(OpDef{.infer = InferAdd,
                                      .gradient = AddGradient,
                                      .may_overwrite = {0, 1},
                                      .commutes = true},
                                2));
  registry.Add("mul", Cheap(Following(OpDef{.infer = InferSameShapes(2),
                                            .gradient = MulGradient,
                                            .may_overwrite = {0, 1},
                                            .commutes = true},
                                      2)));
  registry.Add("affine", Following(OpDef{InferSameShapes(1), AffineGradient, {0}}));
  registry.Add("cast", OpDef{InferCast});
}

}  // namespace lockstep
