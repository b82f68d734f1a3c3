// Reductions. The attribute `reduction` is a Reduction, and `shape` is the result's. It is 1 on the
// axes that are reduced.
//
//   reduce          a -> y, or the sum of the products of a and b, which are broadcast
//   cumulative_sum  x -> y; along `axis`, and from its end if `reverse`

#include <ranges>

#include "core/base/arithmetic.h"
#include "ops/general/helpers.h"

namespace lockstep {
namespace general {
namespace {

Reduction ReductionOf(const Attrs& attrs) {
  return static_cast<Reduction>(attrs.GetInt("reduction"));
}

absl::StatusOr<ValueId> AddReduceNode(Graph& graph, Reduction reduction,
                                      std::vector<ValueId> inputs, const Shape& shape) {
  return graph.Apply("reduce", std::move(inputs),
                     {{"reduction", static_cast<int64_t>(reduction)}, {"shape", shape}});
}

absl::StatusOr<ValueId> ReduceAxes(Graph& graph, Reduction reduction, std::vector<ValueId> inputs,
                                   const Ints& axes) {
  LS_TRY_ASSIGN(const Shape whole, CommonShape(graph.SpecsOf(inputs)));
  Shape shape = whole;
  std::vector<bool> is_named(shape.size());
  for (const int64_t axis : axes) {
    LS_TRY(CheckAxis(whole, axis));
    if (is_named[axis]) return Invalid("axis ", axis, " is named twice");
    if (whole[axis] == 0 && reduction != Reduction::kSum)
      return Invalid("axis ", axis, " is empty, so it has no largest or smallest element");
    is_named[axis] = true;
    shape[axis] = 1;
  }
  if (shape == whole && inputs.size() == 1) return inputs[0];
  return AddReduceNode(graph, reduction, std::move(inputs), shape);
}

// The first winner has the lowest of the winners' places. As in PyTorch, NaN always wins.
absl::StatusOr<ValueId> FindFirstWinner(Graph& graph, Reduction reduction, ValueId x,
                                        const Ints& axes) {
  if (axes.size() != 1) return Invalid("argmax and argmin take one axis, not ", axes.size());
  LS_TRY_ASSIGN(const ValueId best, ReduceAxes(graph, reduction, {x}, axes));
  const int64_t size = graph.spec(x).shape[axes[0]];
  if (size > 1 << 24) return Invalid("float32 cannot name each of ", size, " places");
  Shape line(graph.spec(x).shape.size(), 1);
  line[axes[0]] = size;
  LS_TRY_ASSIGN(ValueId places, Constant(graph, Shape(line.size(), 1), std::array{1.0F}));
  LS_TRY_ASSIGN(places, Expand(graph, places, line));
  LS_TRY_ASSIGN(places, CumulativeSum(graph, places, axes[0]));
  LS_TRY_ASSIGN(places, ApplyFunction(graph, Function::kSub, {places, 1.0}));
  LS_TRY_ASSIGN(places, ApplyFunction(graph, Function::kPlaceIfEqual, {x, best, places}));
  return ReduceAxes(graph, Reduction::kMin, {places}, axes);
}

// Returns `whole` with a 1 wherever `part` has one.
Shape ReducedLike(Shape whole, const Shape& part) {
  for (size_t k = 0; k < whole.size(); ++k) {
    if (part[k] == 1) whole[k] = 1;
  }
  return whole;
}

absl::StatusOr<Specs> InferReduce(const Specs& in, const Attrs& attrs) {
  LS_TRY_ASSIGN(const Shape whole, CommonShape(in));
  const Shape& shape = attrs.GetInts("shape");
  if (in.size() > 2 || shape.size() != whole.size() || ReducedLike(whole, shape) != shape)
    return Invalid("cannot reduce ", FormatShape(whole), " to ", FormatShape(shape));
  return Specs{F32(shape)};
}

absl::Status ReduceGradient(Backward& b) {
  Graph& graph = b.graph();
  const ValueId dy = b.output_gradient();
  for (size_t i = 0; i < b.num_inputs(); ++i) {
    if (!b.Needs(i)) continue;
    const Shape shape = graph.spec(b.input(i)).shape;
    ValueId gradient = 0;
    if (b.num_inputs() == 2) {
      LS_TRY_ASSIGN(gradient, ProductTo(graph, dy, b.input(1 - i), shape));
    } else if (ReductionOf(b.attrs()) == Reduction::kSum) {
      LS_TRY_ASSIGN(gradient, Expand(graph, dy, shape));
    } else {
      LS_TRY_ASSIGN(const ValueId wins, Map(graph, "eq", {b.input(0), b.output()}));
      LS_TRY_ASSIGN(const ValueId ties, SumTo(graph, wins, graph.spec(dy).shape));
      LS_TRY_ASSIGN(const ValueId share, Map(graph, "div", {dy, ties}));
      LS_TRY_ASSIGN(gradient, Map(graph, "mul", {wins, share}));
    }
    b.Set(i, gradient);
  }
  return absl::OkStatus();
}

absl::StatusOr<Specs> InferCumulativeSum(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectFloats(in, 1));
  LS_TRY(CheckAxis(in[0].shape, attrs.GetInt("axis")));
  return in;
}

absl::Status CumulativeSumGradient(Backward& b) {
  return b.Derive(0, "cumulative_sum", {b.output_gradient()},
                  b.attrs().With("reverse", !b.attrs().GetBool("reverse")));
}

// A reduction is a tree of stages, each of which reduces up to so many terms to one partial result.
// That keeps float32 sums accurate, and gives a GPU many threads even for one result.
constexpr int64_t kMostTermsInPart = 64;

struct ReduceStage {
  Walk walk;
  ReduceBody body;  // Without its addresses.
  Shape partials;   // [outer, parts, inner]. The last stage has one part.
};

// Plans the stage that reads `inputs`, on the way to a result of `shape`.
ReduceStage PlanReduceStage(const Specs& inputs, const Shape& shape, int64_t width) {
  const Shape whole = *CommonShape({F32(inputs.front().shape), F32(inputs.back().shape)});
  const Axes axes = Coalesce(
      AxesOf(whole, {{0, inputs.front().shape}, {1, inputs.back().shape}, {kOutput, shape}}));
  Axes kept;
  Axes reduced;
  for (const Axis& axis : axes) (axis.strides[kOutput] == 0 ? reduced : kept).push_back(axis);

  // Neighbouring lanes should read neighbouring elements. If those are terms of one result, the
  // lanes share their line. A GPU's lanes cannot be combined, so there the line must be longer.
  ReduceStage stage = {};
  const bool ends_in_terms = !axes.empty() && axes.back().strides[kOutput] == 0;
  const bool shares_lines =
      ends_in_terms && axes.back().size >= (width == 1 ? 2 * kWidestRun : kShortestRun);
  Axis last;
  if (shares_lines) {
    Axis& line = reduced.back();
    last = {kWidestRun, line.strides};
    stage.body.last_lanes = (line.size - 1) % kWidestRun + 1;
    line.size = DivideRoundingUp(line.size, kWidestRun);
    for (int64_t& stride : line.strides) stride *= kWidestRun;
    // Cursor::ends_line needs the line to be the fastest axis, which one of size 1 is not.
    if (line.size == 1) last.size = stage.body.last_lanes;
  } else if (!kept.empty()) {
    last = kept.back();
    kept.pop_back();
  }
  stage.body.terms = Walk::Plain(reduced);
  const int64_t terms = stage.body.terms.items;
  const int64_t parts = std::max<int64_t>(DivideRoundingUp(terms, kMostTermsInPart), 1);
  stage.body.terms_in_part = DivideRoundingUp(terms, parts);

  const int64_t results_of_part = shares_lines ? kWidestRun / width : last.size;
  int64_t outer = 1;
  for (Axis& axis : kept | std::views::reverse) {
    axis.strides[kOutput] = outer * parts * results_of_part;
    outer *= axis.size;
  }
  Axis& part = kept.emplace_back(Axis{parts});
  part.strides[ReduceBody::kPart] = 1;
  part.strides[kOutput] = results_of_part;
  last.strides[kOutput] = 1;
  kept.push_back(last);
  stage.walk = shares_lines ? Walk::Along(kept, kept.size() - 1, width)
                            : Walk::InRuns(kept, width, ReduceBody::kPart);
  stage.partials =
      shares_lines ? Shape{outer, parts * results_of_part, 1} : Shape{outer, parts, last.size};
  return stage;
}

}  // namespace

absl::StatusOr<ValueId> SumTo(Graph& graph, ValueId x, Shape shape) {
  const Shape whole = graph.spec(x).shape;
  const Shape sums = ReducedLike(whole, shape);
  if (sums == whole) return Expand(graph, x, std::move(shape));
  // A GPU can join sum_rows to the node before it.
  const auto columns = std::ranges::find_if(sums, [](int64_t size) { return size != 1; });
  const ptrdiff_t row_axes = columns - sums.begin();
  if (NumElements(sums) >= kShortestRun && NumElements(whole) > 0 &&
      std::equal(columns, sums.end(), whole.begin() + row_axes)) {
    LS_TRY_ASSIGN(x, graph.Apply("sum_rows", {AsMatrix(graph, x, row_axes)}));
    return Expand(graph, graph.View(x, sums), std::move(shape));
  }
  LS_TRY_ASSIGN(x, AddReduceNode(graph, Reduction::kSum, {x}, sums));
  return Expand(graph, x, std::move(shape));
}

absl::StatusOr<ValueId> ProductTo(Graph& graph, ValueId a, ValueId b, Shape shape) {
  LS_TRY_ASSIGN(const Shape whole, CommonShape({graph.spec(a), graph.spec(b)}));
  const Shape sums = ReducedLike(whole, shape);
  LS_TRY_ASSIGN(const ValueId product, sums == whole
                                           ? ApplyFunction(graph, Function::kMul, {a, b})
                                           : AddReduceNode(graph, Reduction::kSum, {a, b}, sums));
  return Expand(graph, product, std::move(shape));
}

PlanOrError PlanReduce(const KernelSetup& setup, int64_t width) {
  KernelPlan plan;
  if (setup.outputs[0].elements() == 0) return plan;
  Specs inputs = setup.inputs;
  Shape shape = setup.outputs[0].shape;
  std::optional<size_t> source;  // In the scratch memory.
  for (bool is_last = false; !is_last;) {
    ReduceStage stage = PlanReduceStage(inputs, shape, width);
    stage.body.reduction = ReductionOf(setup.attrs);
    is_last = stage.partials[1] == 1;
    const size_t target = plan.scratch_bytes;
    const auto body = [=, fixed = stage.body](const KernelArgs& args) -> Body {
      const auto scratch = [&](size_t offset) {
        return FloatPtr(reinterpret_cast<float*>(static_cast<char*>(args.scratch) + offset));
      };
      ReduceBody bound = fixed;
      bound.a = source ? ConstFloatPtr(scratch(*source)) : args.floats_in(0);
      if (!source && args.inputs.size() == 2) bound.b = args.floats_in(1);
      bound.y = is_last ? args.floats_out(0) : scratch(target);
      return bound;
    };
    plan.passes.push_back({stage.walk, body, stage.body.terms_in_part});
    source = target;
    inputs = {F32(stage.partials)};
    shape = {stage.partials[0], 1, stage.partials[2]};
    if (!is_last) plan.scratch_bytes += AlignUp(inputs[0].bytes());
  }
  return plan;
}

PlanOrError PlanCumulativeSum(const KernelSetup& setup, int64_t width) {
  const Shape shape = AroundAxis(setup.inputs[0].shape, setup.attrs.GetInt("axis"));
  const bool reverse = setup.attrs.GetBool("reverse");
  const auto body = [=](const KernelArgs& args) -> Body {
    return CumulativeSumBody{args.floats_in(0), args.out(0),
                             reverse ? (shape[1] - 1) * shape[2] : 0, shape[1],
                             reverse ? -shape[2] : shape[2]};
  };
  const Axes lines = AxesOf({shape[0], 1, shape[2]}, {{kOutput, shape}});
  return KernelPlan{{{Walk::InRuns(lines, width), body, shape[1]}}};
}

void RegisterReduceOps(Registry& registry) {
  const auto autocast = [](const Attrs& attrs) {
    return Autocast{2, ReductionOf(attrs) == Reduction::kSum ? 0U : 1U};
  };
  registry.Add("reduce",
               OpDef{.infer = InferReduce, .gradient = ReduceGradient, .autocast = autocast});
  registry.Add("cumulative_sum", Following(OpDef{InferCumulativeSum, CumulativeSumGradient}, 1, 0));
}

}  // namespace general

absl::StatusOr<ValueId> Reduce(Graph& graph, std::string_view kind, ValueId x, const Ints& axes) {
  using enum general::Reduction;
  if (kind == "sum") return general::ReduceAxes(graph, kSum, {x}, axes);
  if (kind == "max") return general::ReduceAxes(graph, kMax, {x}, axes);
  if (kind == "min") return general::ReduceAxes(graph, kMin, {x}, axes);
  if (kind == "argmax") return general::FindFirstWinner(graph, kMax, x, axes);
  if (kind == "argmin") return general::FindFirstWinner(graph, kMin, x, axes);
  return Invalid("there is no reduction '", kind, "'");
}

absl::StatusOr<ValueId> SumOfProducts(Graph& graph, ValueId a, ValueId b, const Ints& axes) {
  return general::ReduceAxes(graph, general::Reduction::kSum, {a, b}, axes);
}

absl::StatusOr<ValueId> CumulativeSum(Graph& graph, ValueId x, int64_t axis) {
  return graph.Apply("cumulative_sum", {x}, {{"axis", axis}, {"reverse", false}});
}

}  // namespace lockstep
