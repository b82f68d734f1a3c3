// The file's ops that multiply matrices.

#include <algorithm>

#include "ops/imported/lowering.h"
#include "ops/op_helpers.h"

namespace lockstep::imported {
namespace {

// Whether a matrix, in the last two axes, is cheaper to read transposed.
bool LiesTransposed(const Tensor& matrix) {
  const AxisOrder order = OrderOf(matrix.view);
  const int64_t columns = std::ssize(order) - 1;
  return PlaceOf(order, columns) < PlaceOf(order, columns - 1);
}

Tensor Transposed(const Tensor& matrix) {
  Ints axes = RowMajor(matrix.rank());
  std::swap(axes.end()[-1], axes.end()[-2]);
  return matrix.Viewed(Permuted(matrix.view, axes));
}

TensorOrError LowerLinear(Lowering& l) {
  const Tensor& x = l.input(0);
  LS_TRY(ExpectAxes(x, 1));
  LS_TRY(ExpectAxes(l.input(1), 2, 2));
  const AxisOrder order = EndingRowMajor(OrderOf(x.view), 1);
  const bool lies_transposed = LiesTransposed(l.input(1));
  LS_TRY_ASSIGN(const ValueId dense, l.Dense(x, order));
  std::vector<ValueId> operands = {AsMatrix(l.graph(), dense, x.rank())};
  LS_TRY_ASSIGN(operands.emplace_back(),
                l.Weight(lies_transposed ? Transposed(l.input(1)) : l.input(1)));
  if (l.inputs().size() > 2) {
    LS_TRY_ASSIGN(operands.emplace_back(), l.Weight(l.input(2)));
  }
  LS_TRY_ASSIGN(
      const ValueId y,
      l.graph().Apply("matmul", operands,
                      l.attrs().With("transpose_a", false).With("transpose_b", !lies_transposed)));
  Shape shape = x.shape();
  shape.back() = l.input(1).shape().front();
  return l.Wrap(y, shape, order, x.batched);
}

TensorOrError LowerMatmul(Lowering& l) {
  const bool batched = AnyIsBatched(l.inputs());
  std::vector<ValueId> operands;
  Attrs attrs = l.attrs();
  for (const Tensor& given : l.inputs()) {
    LS_TRY(ExpectAxes(given, std::max<size_t>(l.shape().size(), 2), l.shape().size()));
    if (!std::equal(l.shape().begin(), l.shape().end() - 2, given.shape().begin()))
      return Invalid("its operands are stacks of different shapes");
    const bool lies_transposed = LiesTransposed(given);
    attrs.Set(operands.empty() ? "transpose_a" : "transpose_b", lies_transposed);
    const Tensor stack = lies_transposed ? Transposed(given) : given;
    LS_TRY_ASSIGN(const ValueId dense, l.Dense(stack, RowMajor(stack.rank()), batched));
    const int64_t rows = stack.shape().end()[-2];
    const int64_t columns = stack.shape().back();
    const int64_t matrices = l.graph().spec(dense).elements() / rows / columns;
    operands.push_back(l.graph().View(dense, {matrices, rows, columns}));
  }
  LS_TRY_ASSIGN(const ValueId y, l.graph().Apply("batched_matmul", operands, attrs));
  return l.Wrap(y, l.shape(), RowMajor(l.shape().size()), batched);
}

// If q, k and v are the three parts of one projection, returns that as [B, L, all their features].
std::optional<Tensor> PackedHeads(const Lowering& l) {
  const Shape& q = l.input(0).shape();
  const int64_t heads = q[1] + 2 * l.input(1).shape()[1];
  const Shape shape = {q[0], q[2], heads * q[3]};
  const StridedView whole = DenseView({q[0], heads, q[2], q[3]}, {0, 2, 1, 3});
  int64_t offset = 0;
  for (const Tensor& part : std::span(l.inputs()).first(3)) {
    if (part.value != l.input(0).value || part.view.offset != offset) return std::nullopt;
    for (size_t axis = 0; axis < 4; ++axis) {
      if (part.shape()[axis] > 1 && part.view.strides[axis] != whole.strides[axis])
        return std::nullopt;
    }
    offset += part.shape()[1] * q[3];
  }
  return l.input(0).Viewed(DenseView(shape, RowMajor(3)));
}

// Returns the bias as [N B or 1, H or 1, L or 1, L].
absl::StatusOr<ValueId> AttentionBias(Lowering& l, bool batched) {
  const Shape& q = l.input(0).shape();
  LS_TRY_ASSIGN(StridedView view, Expanded(l.input(3).view, {q[0], q[1], q[2], q[2]}));
  view = Unexpanded(view);
  const bool varies = l.input(3).batched || view.shape[0] > 1;
  view.shape[3] = q[2];
  if (varies) view.shape[0] = q[0];
  LS_TRY_ASSIGN(const ValueId bias,
                l.Dense(l.input(3).Viewed(view), RowMajor(4), batched && varies));
  view.shape[0] *= l.Samples(batched && varies);
  return l.graph().View(bias, view.shape);
}

TensorOrError LowerAttention(Lowering& l) {
  const AxisOrder heads_last = {0, 2, 1, 3};
  for (size_t i = 0; i < 3; ++i) LS_TRY(ExpectAxes(l.input(i), 4, 4));
  const Shape& q = l.input(0).shape();
  const Shape& k = l.input(1).shape();
  const bool drops = l.attrs().GetFloat("p") > 0;
  if (k != l.input(2).shape() || k != Shape{q[0], k[1], q[2], q[3]} || (drops && q[0] > 1))
    return Invalid("its queries, keys and values do not fit together");
  const bool batched = AnyIsBatched(l.inputs()) || drops;
  const std::optional<Tensor> packed = PackedHeads(l);
  std::vector<ValueId> operands;
  for (size_t i = 0; i < (packed ? 1 : 3); ++i) {
    LS_TRY_ASSIGN(const ValueId dense, packed ? l.Dense(*packed, RowMajor(3), batched)
                                              : l.Dense(l.input(i), heads_last, batched));
    const int64_t rows = l.Samples(batched) * q[0];
    const int64_t features = l.graph().spec(dense).elements() / rows / q[2];
    operands.push_back(l.graph().View(dense, {rows, q[2], features}));
  }
  Attrs attrs = l.attrs();
  attrs.Set("heads", q[1]);
  attrs.Set("kv_heads", k[1]);
  attrs.Set("packed", packed.has_value());
  attrs.Set("layer", l.index());
  if (l.inputs().size() > 3) {
    attrs.Set("biased", true);
    LS_TRY_ASSIGN(operands.emplace_back(), AttentionBias(l, batched));
  }
  if (drops) operands.push_back(l.AsLayer().draw_position());
  LS_TRY_ASSIGN(const ValueId y, l.graph().Apply("attention", operands, attrs));
  return l.Wrap(y, q, heads_last, batched);
}

// Swaps the first two axes of `value`, seen as [first, second, the rest].
absl::StatusOr<ValueId> SwapLeadingAxes(Graph& graph, ValueId value, int64_t first,
                                        int64_t second) {
  const int64_t rest = graph.spec(value).elements() / first / second;
  return CopyStrided(graph, value, {{second, first, rest}, {rest, second * rest, 1}});
}

TensorOrError LowerRecurrent(Lowering& l) {
  LS_TRY(ExpectAxes(l.input(0), 3, 3));
  Graph& graph = l.graph();
  const bool batched = AnyIsBatched(l.inputs());
  LS_TRY_ASSIGN(const ValueId gates, l.Dense(l.input(0), RowMajor(3), batched));
  const int64_t rows = l.Samples(batched) * l.input(0).shape()[0];
  std::vector<ValueId> operands;
  LS_TRY_ASSIGN(operands.emplace_back(),
                SwapLeadingAxes(graph, gates, rows, l.input(0).shape()[1]));
  LS_TRY_ASSIGN(operands.emplace_back(), l.Weight(l.input(1)));
  LS_TRY_ASSIGN(operands.emplace_back(), l.Weight(l.input(2)));
  for (const Tensor& state : std::span(l.inputs()).subspan(3)) {
    LS_TRY(ExpectAxes(state, 2, 2));
    LS_TRY_ASSIGN(const ValueId dense, l.Dense(state, RowMajor(2), batched));
    operands.push_back(AsMatrix(graph, dense, 2));
  }
  LS_TRY_ASSIGN(ValueId y, graph.Apply("recurrent", operands, l.attrs()));
  const Shape steps = graph.spec(y).shape;
  LS_TRY_ASSIGN(y, SwapLeadingAxes(graph, y, steps[0], rows));
  return l.Wrap(y, {l.input(0).shape()[0], steps[0], steps[2]}, RowMajor(3), batched);
}

}  // namespace

void RegisterProducts(Registry& registry) {
  using enum ParamType;
  registry.Add("linear", FileOp{{Float32Param()}, 2, 3, LowerLinear});
  registry.Add("matmul", FileOp{{Float32Param()}, 2, 2, LowerMatmul});
  registry.Add("attention", FileOp{{Required("is_causal", kBool), Required("scale", kFloat),
                                    Required("p", kFloat, kZeroToOne), Float32Param()},
                                   3,
                                   4,
                                   LowerAttention});
  registry.Add("recurrent", FileOp{{Choice("cell", {"lstm", "gru", "rnn_tanh", "rnn_relu"}),
                                    Required("reverse", kBool)},
                                   4,
                                   5,
                                   LowerRecurrent});
}

}  // namespace lockstep::imported
