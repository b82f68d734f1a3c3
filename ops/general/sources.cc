// Ops that make a tensor of the attribute `shape` from no other.
//
//   constant  -> y; `values` has the bytes of its float32 numbers
//   draw      DrawPosition -> y; attributes `layer`, `per_sample` and `is_normal`

#include "ops/general/helpers.h"

namespace lockstep {
namespace general {
namespace {

absl::StatusOr<Specs> InferConstant(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectInputs(in, {}));
  if (!attrs.Has("values")) return Invalid("a constant needs its values");
  const TensorSpec spec = F32(attrs.GetInts("shape"));
  LS_TRY(CheckShape(spec.shape));
  const size_t bytes = attrs.GetString("values").size();
  if (bytes != spec.bytes()) {
    return Invalid("a constant of shape ", FormatShape(spec.shape), " cannot have ",
                   bytes / sizeof(float), " numbers");
  }
  return Specs{spec};
}

absl::StatusOr<Specs> InferDraw(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectInputs(in, {{DType::kI64, {3}}}));
  const Shape& shape = attrs.GetInts("shape");
  if (attrs.GetBool("per_sample") && shape.empty())
    return Invalid("a draw for each sample must have a batch axis");
  return Specs{F32(shape)};
}

}  // namespace

absl::StatusOr<ValueId> Zeros(Graph& graph, Shape shape) {
  LS_TRY_ASSIGN(const ValueId zero, Constant(graph, Shape(shape.size(), 1), std::array{0.0F}));
  return Expand(graph, zero, std::move(shape));
}

PlanOrError PlanConstant(const KernelSetup& setup, int64_t width) {
  const std::span bytes(setup.attrs.GetString("values"));
  LS_TRY_ASSIGN(const Buffer table, UploadTable(setup.device, std::as_bytes(bytes)));
  const auto body = [table](const KernelArgs& args) -> Body {
    return CopyBody{.x = table.as<float>(), .y = args.floats_out(0)};
  };
  return KernelPlan{{{InOrder(setup.outputs[0].elements(), width), body}}};
}

PlanOrError PlanDraw(const KernelSetup& setup, int64_t width) {
  const bool per_sample = setup.attrs.GetBool("per_sample");
  const Shape& shape = setup.outputs[0].shape;
  const int64_t samples = per_sample ? shape[0] : 1;
  const int64_t each = NumElements(per_sample ? SampleOf(shape) : shape);
  const Axes axes =
      AxesOf({samples, each}, {{0, {samples, 1}}, {1, {1, each}}, {kOutput, {samples, each}}});
  const int64_t layer = setup.attrs.GetInt("layer");
  const bool is_normal = setup.attrs.GetBool("is_normal");
  const auto body = [=](const KernelArgs& args) -> Body {
    return DrawBody{args.in<DrawPosition>(0), args.out(0), layer, per_sample, is_normal};
  };
  return KernelPlan{{{Walk::InRuns(axes, width, /*uniform=*/0), body}}};
}

void RegisterSourceOps(Registry& registry) {
  registry.Add("constant", OpDef{InferConstant});
  registry.Add("draw", OpDef{InferDraw});
}

}  // namespace general

absl::StatusOr<ValueId> Constant(Graph& graph, const Shape& shape, std::span<const float> values) {
  std::string bytes(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  return graph.Apply("constant", {}, {{"shape", shape}, {"values", std::move(bytes)}});
}

absl::StatusOr<ValueId> Draw(Graph& graph, std::string_view kind, const Shape& shape,
                             ValueId draw_position, int64_t layer, bool per_sample) {
  if (kind != "uniform" && kind != "normal")
    return Invalid("there is no distribution '", kind, "'");
  return graph.Apply("draw", {draw_position},
                     {{"shape", shape},
                      {"layer", layer},
                      {"per_sample", per_sample},
                      {"is_normal", kind == "normal"}});
}

}  // namespace lockstep
