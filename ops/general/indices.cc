// Ops on indices. Those of `gather` are float32, and name elements on its attribute `axis`.
//
//   gather        x, indices -> y
//   gather_grad   dy, indices -> dx; `shape` is that of x
//   to_indices    float32 -> int32 below `count`
//   from_indices  int32 -> float32

#include "ops/general/helpers.h"

namespace lockstep {
namespace general {
namespace {

Shape WithOneAt(Shape shape, int64_t axis) {
  shape[axis] = 1;
  return shape;
}

absl::StatusOr<Specs> InferGather(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectFloats(in, 2));
  const int64_t axis = attrs.GetInt("axis");
  LS_TRY(CheckAxis(in[0].shape, axis));
  LS_TRY_ASSIGN(const Shape shape, CommonShape({F32(WithOneAt(in[0].shape, axis)), in[1]}));
  return Specs{F32(shape)};
}

absl::StatusOr<Specs> InferGatherGradient(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectFloats(in, 2));
  const TensorSpec x = F32(attrs.GetInts("shape"));
  LS_TRY_ASSIGN(const Specs y, InferGather({x, in[1]}, attrs));
  LS_TRY(ExpectInputs(in, {y[0], in[1]}));
  return Specs{x};
}

absl::Status GatherGradient(Backward& b) {
  Graph& graph = b.graph();
  if (b.Needs(1)) {
    LS_TRY_ASSIGN(const ValueId zeros, Zeros(graph, graph.spec(b.input(1)).shape));
    b.Set(1, zeros);
  }
  return b.Derive(0, "gather_grad", {b.output_gradient(), b.input(1)},
                  b.attrs().With("shape", graph.spec(b.input(0)).shape));
}

absl::StatusOr<Specs> InferToIndices(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectFloats(in, 1));
  const int64_t count = attrs.GetInt("count");
  if (count < 1 || count > INT32_MAX) return Invalid("indices cannot name ", count, " elements");
  return Specs{{DType::kI32, in[0].shape}};
}

absl::StatusOr<Specs> InferFromIndices(const Specs& in, const Attrs&) {
  const Shape shape = in.empty() ? Shape() : in[0].shape;
  LS_TRY(ExpectInputs(in, {{DType::kI32, shape}}));
  return Specs{F32(shape)};
}

}  // namespace

PlanOrError PlanGather(const KernelSetup& setup, int64_t width) {
  const int64_t axis = setup.attrs.GetInt("axis");
  const Shape& x = setup.inputs[0].shape;
  const Shape& y = setup.outputs[0].shape;
  Axes axes = AxesOf(y, {{0, x}, {1, setup.inputs[1].shape}, {kOutput, y}});
  axes[axis].strides[0] = 0;
  const auto body = [line = AroundAxis(x, axis)](const KernelArgs& args) -> Body {
    return GatherBody{args.floats_in(0), args.in(1), args.floats_out(0), line[1], line[2]};
  };
  return KernelPlan{{{Walk::InRuns(axes, width), body}}};
}

PlanOrError PlanGatherGradient(const KernelSetup& setup, int64_t width) {
  const int64_t axis = setup.attrs.GetInt("axis");
  const Shape& x = setup.outputs[0].shape;
  const Shape& y = setup.inputs[0].shape;
  Axes axes = AxesOf(y, {{0, y}, {1, setup.inputs[1].shape}, {kOutput, x}});
  axes[axis].strides[kOutput] = 0;
  Axes lines;
  Axes repeats;
  for (const Axis& own : axes) (own.strides[kOutput] == 0 ? repeats : lines).push_back(own);
  const Walk terms = Walk::Plain(Coalesce(repeats));
  const auto body = [terms, line = AroundAxis(x, axis)](const KernelArgs& args) -> Body {
    return ScatterBody{args.floats_in(0), args.in(1), args.out(0), line[1], line[2], terms};
  };
  return KernelPlan{{ClearOutput(setup, width), {Walk::InRuns(lines, width), body, terms.items}}};
}

PlanOrError PlanToIndices(const KernelSetup& setup, int64_t width) {
  const auto last = static_cast<int32_t>(setup.attrs.GetInt("count") - 1);
  const auto body = [last](const KernelArgs& args) -> Body {
    return ToIndicesBody{args.in(0), args.out<int32_t>(0), last};
  };
  return KernelPlan{{{InOrder(setup.inputs[0].elements(), width), body}}};
}

PlanOrError PlanFromIndices(const KernelSetup& setup, int64_t width) {
  const auto body = [](const KernelArgs& args) -> Body {
    return FromIndicesBody{args.in<int32_t>(0), args.out(0)};
  };
  return KernelPlan{{{InOrder(setup.inputs[0].elements(), width), body}}};
}

void RegisterIndexOps(Registry& registry) {
  registry.Add("gather", Following(OpDef{InferGather, GatherGradient}));
  registry.Add("gather_grad", Following(OpDef{InferGatherGradient}, 1, 0));
  registry.Add("to_indices", OpDef{.infer = InferToIndices, .detaches = true});
  registry.Add("from_indices", OpDef{.infer = InferFromIndices, .detaches = true});
}

}  // namespace general

absl::StatusOr<ValueId> Gather(Graph& graph, ValueId x, int64_t axis, ValueId indices) {
  return graph.Apply("gather", {x, indices}, {{"axis", axis}});
}

absl::StatusOr<ValueId> ToIndices(Graph& graph, ValueId x, int64_t count) {
  return graph.Apply("to_indices", {x}, {{"count", count}});
}

absl::StatusOr<ValueId> FromIndices(Graph& graph, ValueId x) {
  return graph.Apply("from_indices", {x});
}

}  // namespace lockstep
