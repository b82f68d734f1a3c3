// Images are [N, H, W, C] and filters [O, C / groups, KH, KW]. Attributes: a Window's, `groups`,
// and for the gradients `input_shape`.
//
//   conv2d              x, filters, optional bias [O] -> y
//   conv2d_grad_input   dy, filters -> dx
//   conv2d_grad_filter  dy, x -> dfilters
//   zeros               -> zeros of the attribute `shape`
//
// A transposed convolution is conv2d_grad_input, which therefore has a gradient too.

#include "ops/convolution.h"

#include <algorithm>
#include <array>

#include "ops/op_helpers.h"
#include "ops/window.h"

namespace lockstep {
namespace {

absl::StatusOr<Specs> InferConvolution(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectRank(in, 1, 4));
  const int64_t out_channels = in[1].shape[0];
  LS_TRY_ASSIGN(const ConvolutionSpecs specs,
                DescribeConvolution(in[0].shape, out_channels, attrs));
  Specs expected = {specs.input, specs.filters};
  if (in.size() > 2) expected.push_back(F32({out_channels}));
  LS_TRY(ExpectInputs(in, expected));
  return Specs{specs.output};
}

// A convolution and each of its gradients have the same count. Products with padding are included.
double CountFlops(const ConvolutionSpecs& specs) {
  const int64_t pixels = specs.output.elements() / specs.filters.shape[0];
  return 2.0 * static_cast<double>(pixels) * static_cast<double>(specs.filters.elements());
}

double ForwardFlops(const Specs& in, const Specs&, const Attrs& attrs) {
  return CountFlops(*DescribeConvolution(in[0].shape, in[1].shape[0], attrs));
}

// Defines the op that computes the gradient of one operand from dy and the other operand.
OpDef GradientOp(TensorSpec ConvolutionSpecs::* operand, TensorSpec ConvolutionSpecs::* other,
                 absl::Status (*gradient)(Backward&) = nullptr) {
  const auto specs_of = [](const Specs& in, const Attrs& attrs) {
    return DescribeConvolution(attrs.GetInts("input_shape"), in[0].shape[3], attrs);
  };
  const auto infer = [=](const Specs& in, const Attrs& attrs) -> absl::StatusOr<Specs> {
    LS_TRY(ExpectRank(in, 0, 4));
    LS_TRY_ASSIGN(const ConvolutionSpecs specs, specs_of(in, attrs));
    LS_TRY(ExpectInputs(in, {specs.output, specs.*other}));
    return Specs{specs.*operand};
  };
  const auto flops = [=](const Specs& in, const Specs&, const Attrs& attrs) {
    return CountFlops(*specs_of(in, attrs));
  };
  return Rounding({.infer = infer, .gradient = gradient, .flops = flops});
}

// Returns a tensor with the same per-channel sums as `dy`, for the bias's gradient. A max pool's
// gradient only moves each element to another pixel, so its smaller input can be summed instead.
ValueId WithSameChannelSums(const Graph& graph, ValueId dy) {
  const int producer = graph.value(dy).producer;
  if (producer < 0 || graph.nodes()[producer].op != "max_pool2d_grad") return dy;
  return graph.nodes()[producer].inputs[0];
}

absl::Status ConvolutionGradient(Backward& b) {
  const ValueId dy = b.output_gradient();
  const Attrs attrs = b.attrs().With("input_shape", b.graph().spec(b.input(0)).shape);
  LS_TRY(b.Derive(2, "sum_rows", {AsMatrix(b.graph(), WithSameChannelSums(b.graph(), dy), 3)}));
  LS_TRY(b.Derive(1, "conv2d_grad_filter", {dy, b.input(0)}, attrs));
  return b.Derive(0, "conv2d_grad_input", {dy, b.input(1)}, attrs);
}

absl::Status TransposedConvolutionGradient(Backward& b) {
  LS_TRY(b.Derive(1, "conv2d_grad_filter", {b.input(0), b.output_gradient()}, b.attrs()));
  return b.Derive(0, "conv2d", {b.output_gradient(), b.input(1)}, b.attrs());
}

absl::StatusOr<Specs> InferZeros(const Specs& in, const Attrs& attrs) {
  LS_TRY(ExpectInputs(in, {}));
  if (!attrs.Has("shape")) return Invalid("the attribute shape is missing");
  return Specs{F32(attrs.GetInts("shape"))};
}

// Returns the size of a transposed convolution's result along its rows (0) or columns (1).
absl::StatusOr<int64_t> TransposedSize(int64_t size, const Attrs& attrs, size_t axis) {
  const auto get = [&](const char* name) { return attrs.GetInts(name)[axis]; };
  if (get("output_padding") >= std::max(get("stride"), get("dilation")))
    return Invalid("output_padding must be smaller than either stride or dilation");
  if (size > kMaxElements / get("stride")) return Invalid("the result has too many elements");
  const int64_t result = (size - 1) * get("stride") + get("dilation") * (get("kernel_size") - 1) +
                         1 - 2 * get("padding") + get("output_padding");
  if (result < 1) return Invalid("padding leaves nothing of the result");
  return result;
}

// Extends an axis of `x` with zeros to the given size.
absl::StatusOr<ValueId> Extend(Graph& graph, ValueId x, size_t axis, int64_t size) {
  Shape shape = graph.spec(x).shape;
  if (std::exchange(shape[axis], size) == size) return x;
  LS_TRY(CheckShape(shape));
  x = AsMatrix(graph, x, axis);
  const int64_t rows = graph.spec(x).shape[0];
  const Shape missing = {rows, (NumElements(shape) - graph.spec(x).elements()) / rows};
  LS_TRY_ASSIGN(const ValueId zeros, graph.Apply("zeros", {}, {{"shape", missing}}));
  LS_TRY_ASSIGN(x, graph.Apply("concat_columns", {x, zeros}));
  return graph.View(x, shape);
}

}  // namespace

absl::StatusOr<ConvolutionSpecs> DescribeConvolution(const Shape& input, int64_t out_channels,
                                                     const Attrs& attrs) {
  LS_TRY_ASSIGN(const Window window, MakeWindow(input, attrs));
  const int64_t groups = attrs.GetInt("groups");
  if (window.channels == 0 || out_channels == 0) return Invalid("a convolution needs channels");
  if (groups < 1 || window.channels % groups != 0 || out_channels % groups != 0) {
    return Invalid("groups is ", groups, "; choose a number that divides both its ",
                   window.channels, " input channels and its ", out_channels, " out_channels");
  }
  return ConvolutionSpecs{
      F32(input),
      F32({out_channels, window.channels / groups, window.rows.kernel, window.columns.kernel}),
      F32(OutputShape(window, out_channels))};
}

absl::StatusOr<ValueId> ApplyTransposedConvolution(Graph& graph, ValueId x, ValueId filters,
                                                   const Attrs& attrs) {
  const Specs in = graph.SpecsOf(std::array{x, filters});
  LS_TRY(ExpectRank(in, 0, 4));
  LS_TRY(ExpectRank(in, 1, 4));
  LS_TRY(ExpectElements(in));
  for (const char* name : {"kernel_size", "stride", "dilation"}) LS_TRY(CheckPair(attrs, name, 1));
  for (const char* name : {"padding", "output_padding"}) LS_TRY(CheckPair(attrs, name, 0));
  const int64_t groups = attrs.GetInt("groups");
  if (groups < 1 || in[1].shape[0] % groups != 0)
    return Invalid("groups is ", groups, ", but must divide the ", in[1].shape[0], " channels");

  Shape result = {in[0].shape[0], 0, 0, in[1].shape[1] * groups};
  for (const size_t axis : {0, 1}) {
    const int64_t size = in[0].shape[1 + axis];
    LS_TRY_ASSIGN(result[1 + axis], TransposedSize(size, attrs, axis));
    // Each whole stride of output_padding holds one more window, to which no input belongs.
    const int64_t more = attrs.GetInts("output_padding")[axis] / attrs.GetInts("stride")[axis];
    LS_TRY_ASSIGN(x, Extend(graph, x, 1 + axis, size + more));
  }
  LS_TRY(CheckShape(result));
  return graph.Apply("conv2d_grad_input", {x, filters}, attrs.With("input_shape", result));
}

void RegisterConvolutionOps(Registry& registry) {
  registry.Add("conv2d", Rounding(OpDef{.infer = InferConvolution,
                                        .gradient = ConvolutionGradient,
                                        .flops = ForwardFlops}));
  registry.Add("conv2d_grad_input", GradientOp(&ConvolutionSpecs::input, &ConvolutionSpecs::filters,
                                               TransposedConvolutionGradient));
  registry.Add("conv2d_grad_filter",
               GradientOp(&ConvolutionSpecs::filters, &ConvolutionSpecs::input));
  registry.Add("zeros", OpDef{InferZeros});
}

}  // namespace lockstep
