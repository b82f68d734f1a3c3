// Copies between a dense tensor and a view, which the attributes `shape`, `strides` and `offset`
// describe.
//
//   copy_strided   x -> the view's elements of x
//   place_strided  x -> [`elements`], whose view holds x and whose other elements are 0

#include <numeric>
#include <ranges>

#include "ops/general/helpers.h"

namespace lockstep {
namespace general {
namespace {

StridedView ViewOf(const Attrs& attrs) {
  return {attrs.GetInts("shape"), attrs.GetInts("strides"), attrs.GetInt("offset")};
}

Attrs AttrsOf(const StridedView& view) {
  return {{"shape", view.shape}, {"strides", view.strides}, {"offset", view.offset}};
}

// Returns the view's axes, from the smallest stride to the largest.
std::vector<size_t> ByStride(const StridedView& view) {
  std::vector<size_t> order(view.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t k) { return view.strides[k]; });
  return order;
}

absl::Status CheckView(const StridedView& view, int64_t elements) {
  LS_TRY(CheckWalkable(view.shape));
  const auto refuse = [&](std::string_view fault) {
    return Invalid("a view of shape ", FormatShape(view.shape), " with the strides ",
                   FormatShape(view.strides), " and the offset ", view.offset, " ", fault);
  };
  if (view.strides.size() != view.shape.size()) return refuse("must have one stride for each axis");
  if (NumElements(view.shape) == 0) return absl::OkStatus();
  const std::string outside = absl::StrCat("does not lie within ", elements, " elements");
  if (view.offset < 0 || view.offset >= elements) return refuse(outside);
  int64_t reach = 0;  // From the first element to the last.
  for (const size_t k : ByStride(view)) {
    const int64_t steps = view.shape[k] - 1;
    const int64_t stride = view.strides[k];
    if (steps == 0 || stride == 0) continue;
    if (stride < 0 || stride > (elements - 1 - view.offset - reach) / steps) return refuse(outside);
    if (stride <= reach) return refuse("has axes that overlap");
    reach += steps * stride;
  }
  return absl::OkStatus();
}

// Returns the view's axes, with its strides in the channel `strided` and dense ones in `dense`.
Axes AxesOfView(const StridedView& view, int strided, int dense) {
  if (NumElements(view.shape) == 0) return {{0}};
  Axes axes = AxesOf(view.shape, {{dense, view.shape}});
  for (size_t k = 0; k < axes.size(); ++k) axes[k].strides[strided] = view.strides[k];
  return Coalesce(axes);
}

absl::StatusOr<Specs> InferCopyStrided(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectFloats(in, 1));
  LS_TRY(CheckView(ViewOf(attrs), in[0].elements()));
  return Specs{F32(attrs.GetInts("shape"))};
}

absl::StatusOr<Specs> InferPlaceStrided(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectFloats(in, 1));
  LS_TRY(ExpectInputs(in, {F32(attrs.GetInts("shape"))}));
  LS_TRY(CheckView(ViewOf(attrs), attrs.GetInt("elements")));
  return Specs{F32({attrs.GetInt("elements")})};
}

absl::Status CopyStridedGradient(Backward& b) {
  Graph& graph = b.graph();
  const int64_t elements = graph.spec(b.input(0)).elements();
  StridedView view = ViewOf(b.attrs());
  const bool is_empty = NumElements(view.shape) == 0;
  for (size_t k = 0; k < view.shape.size() && !is_empty; ++k) {
    if (view.strides[k] == 0) view.shape[k] = 1;
  }
  LS_TRY_ASSIGN(const ValueId dy, SumTo(graph, b.output_gradient(), view.shape));
  if (NumElements(view.shape) < elements)
    return b.Derive(0, "place_strided", {dy}, AttrsOf(view).With("elements", elements));

  // The view only permutes the axes.
  const Ints dense = DenseStrides(view.shape);
  StridedView inverse;
  const std::vector<size_t> order = ByStride(view);
  for (const size_t k : order | std::views::reverse) {
    inverse.shape.push_back(view.shape[k]);
    inverse.strides.push_back(dense[k]);
  }
  LS_TRY_ASSIGN(const ValueId dx, CopyStrided(graph, dy, inverse));
  b.Set(0, dx);
  return absl::OkStatus();
}

// An op that reads or adds to a part of a tensor leaves the rest alone.
uint64_t ViewBytes(const Graph& graph, const Node& node, std::string_view) {
  const TensorSpec& x = graph.spec(node.inputs[0]);
  const TensorSpec& y = graph.spec(node.outputs[0]);
  if (node.op == "place_strided") return x.bytes() + y.bytes();
  const uint64_t shared = std::min(x.elements(), y.elements());
  return shared * SizeOf(x.dtype) +
         (node.inputs.size() == 1 ? y.bytes() : 2 * shared * SizeOf(y.dtype));
}

}  // namespace

absl::StatusOr<ValueId> Expand(Graph& graph, ValueId x, Shape shape) {
  const Shape own = graph.spec(x).shape;
  if (own == shape) return x;
  Ints strides = DenseStrides(own);
  for (size_t k = 0; k < own.size(); ++k) {
    if (own[k] == 1) strides[k] = 0;
  }
  return CopyStrided(graph, x, {std::move(shape), strides});
}

PlanOrError PlanCopyStrided(const KernelSetup& setup, int64_t width) {
  const StridedView view = ViewOf(setup.attrs);
  if (NumElements(view.shape) == 0) return KernelPlan();
  const auto body = [offset = view.offset](const KernelArgs& args) -> Body {
    return CopyBody{.x = args.floats_in(0) + offset, .y = args.floats_out(0)};
  };
  return KernelPlan{{{Walk::InRuns(AxesOfView(view, 0, kOutput), width), body}}};
}

// If an addition is fused with the op, its other operand is input 1.
PlanOrError PlanPlaceStrided(const KernelSetup& setup, int64_t width) {
  const bool adds = setup.inputs.size() == 2;
  KernelPlan plan = {{ClearOutput(setup, width)}};
  if (adds) {
    plan.passes[0].body = [](const KernelArgs& args) -> Body {
      return CopyBody{.x = args.floats_in(1), .y = args.floats_out(0)};
    };
    plan.passes[0].is_needless_in_place = true;
  }
  const StridedView view = ViewOf(setup.attrs);
  if (NumElements(view.shape) == 0) return plan;
  const auto body = [adds, offset = view.offset](const KernelArgs& args) -> Body {
    return CopyBody{args.floats_in(0), adds ? args.floats_in(1) + offset : ConstFloatPtr(),
                    args.floats_out(0) + offset};
  };
  plan.passes.push_back({Walk::InRuns(AxesOfView(view, kOutput, 0), width), body});
  return plan;
}

void RegisterStridedOps(Registry& registry) {
  registry.Add("copy_strided", Following(OpDef{.infer = InferCopyStrided,
                                               .gradient = CopyStridedGradient,
                                               .bytes_moved = ViewBytes}));
  registry.Add("place_strided", Following(OpDef{.infer = InferPlaceStrided,
                                                .may_overwrite = {1},
                                                .adds_in_place = true,
                                                .bytes_moved = ViewBytes}));
}

}  // namespace general

absl::StatusOr<ValueId> CopyStrided(Graph& graph, ValueId x, const StridedView& view) {
  const Attrs attrs = general::AttrsOf(view);
  LS_TRY(general::InferCopyStrided({graph.spec(x)}, attrs).status());
  general::Axes axes = general::AxesOfView(view, 0, general::kOutput);
  const int64_t elements = graph.spec(x).elements();
  const auto repeats = [](const general::Axis& axis) { return axis.strides[0] == 0; };
  if (NumElements(view.shape) == elements && std::ranges::none_of(axes, repeats)) {
    // The view permutes the axes.
    if (axes.size() <= 1) return graph.View(x, view.shape);
    if (axes.size() == 2) axes.insert(axes.begin(), {1, {elements}});
    if (axes.size() == 3 && axes[0].strides[0] == axes[1].size * axes[2].size) {
      const ValueId matrices = graph.View(x, {axes[0].size, axes[2].size, axes[1].size});
      LS_TRY_ASSIGN(const ValueId transposed, graph.Apply("transpose", {matrices}));
      return graph.View(transposed, view.shape);
    }
  }
  return graph.Apply("copy_strided", {x}, attrs);
}

}  // namespace lockstep
