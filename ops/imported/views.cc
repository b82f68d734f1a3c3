// The file's ops that only pick and arrange elements.

#include <algorithm>
#include <cmath>

#include "ops/imported/lowering.h"
#include "ops/op_helpers.h"

namespace lockstep::imported {
namespace {

TensorOrError LowerReshape(Lowering& l) { return l.Reshape(l.input(), l.shape()); }

TensorOrError LowerExpand(Lowering& l) {
  LS_TRY_ASSIGN(StridedView view, Expanded(l.input().view, l.shape()));
  return l.input().Viewed(std::move(view));
}

TensorOrError LowerPermute(Lowering& l) {
  const Ints& axes = l.attrs().GetInts("axes");
  if (!std::ranges::is_permutation(axes, RowMajor(l.input().rank())))
    return Invalid(FormatShape(axes), " is no order of its axes");
  return l.input().Viewed(Permuted(l.input().view, axes));
}

TensorOrError LowerSlice(Lowering& l) {
  LS_TRY_ASSIGN(const int64_t axis, l.Axis());
  const int64_t start = l.attrs().GetInt("start");
  const int64_t step = l.attrs().GetInt("step");
  const int64_t count = l.attrs().GetInt("count");
  StridedView view = l.input().view;
  if (start + (count - 1) * step >= view.shape[axis]) return Invalid("the slice is out of range");
  view.offset += start * view.strides[axis];
  if (count > 1) view.strides[axis] *= step;
  view.shape[axis] = count;
  return l.input().Viewed(std::move(view));
}

TensorOrError LowerConcat(Lowering& l) {
  LS_TRY_ASSIGN(const int64_t axis, l.Axis());
  Shape shape = l.input().shape();
  int64_t total = 0;
  for (const Tensor& part : l.inputs()) {
    LS_TRY(ExpectAxes(part, shape.size(), shape.size()));
    shape[axis] = part.shape()[axis];
    if (part.shape() != shape) return Invalid("its operands differ on another axis");
    total = std::min(total + shape[axis], kMaxElements + 1);
  }
  shape[axis] = total;
  const AxisOrder order = CommonOrder(l.inputs());
  const bool batched = AnyIsBatched(l.inputs());
  LS_TRY(CheckShape(Batched(l.Samples(batched), shape)));
  std::vector<ValueId> matrices;
  for (const Tensor& part : l.inputs()) {
    LS_TRY_ASSIGN(const ValueId dense, l.Dense(part, order, batched));
    matrices.push_back(AsMatrix(l.graph(), dense, 1 + PlaceOf(order, axis)));
  }
  LS_TRY_ASSIGN(const ValueId joined, l.graph().Apply("concat_columns", matrices));
  return l.Wrap(joined, shape, order, batched);
}

TensorOrError LowerGather(Lowering& l) {
  LS_TRY_ASSIGN(const int64_t axis, l.Axis());
  LS_TRY(ExpectAxes(l.input(1), l.input().rank(), l.input().rank()));
  const AxisOrder order = RowMajor(l.input().rank());
  // Neither operand is copied along the axes on which it is broadcast, as the result may be too.
  StridedView source = Unexpanded(l.input().view);
  source.shape[axis] = l.input().shape()[axis];
  LS_TRY_ASSIGN(const ValueId x, l.Dense(l.input().Viewed(source), order));
  LS_TRY_ASSIGN(const ValueId ids, l.Dense(l.input(1).Viewed(Unexpanded(l.input(1).view)), order));
  LS_TRY_ASSIGN(const ValueId y, Gather(l.graph(), x, 1 + axis, ids));
  LS_TRY_ASSIGN(Tensor result,
                l.Wrap(y, SampleOf(l.graph().spec(y).shape), order, AnyIsBatched(l.inputs())));
  LS_TRY_ASSIGN(result.view, Expanded(result.view, l.shape()));
  return result;
}

// Where PyTorch would raise an error, a computed id that is out of range gives NaN, which stops
// the job.
TensorOrError PoisonOutOfRange(Lowering& l, const Tensor& rows, const Tensor& ids, int64_t count) {
  LS_TRY_ASSIGN(const Tensor zero, l.Number(0));
  LS_TRY_ASSIGN(const Tensor last, l.Number(static_cast<double>(count - 1)));
  LS_TRY_ASSIGN(const Tensor poison, l.Number(NAN));
  LS_TRY_ASSIGN(const Tensor clamped, l.Map("clamp", {ids, zero, last}));
  LS_TRY_ASSIGN(const Tensor is_valid, l.Map("eq", {ids, clamped}));
  LS_TRY_ASSIGN(Tensor term, l.Map("where", {is_valid, zero, poison}));
  term.view.shape.push_back(1);
  term.view.strides.push_back(0);
  return l.Map("add", {rows, term});
}

TensorOrError LowerEmbedding(Lowering& l) {
  const Tensor& ids = l.input(0);
  LS_TRY(ExpectAxes(l.input(1), 2, 2));
  const int64_t count = l.input(1).shape()[0];
  Attrs attrs = l.attrs().With("num_embeddings", count);
  if (count > INT32_MAX || (attrs.Has("padding_idx") && attrs.GetInt("padding_idx") >= count))
    return Invalid("its table is too long, or its padding row is not in it");
  AxisOrder order = OrderOf(ids.view);
  LS_TRY_ASSIGN(const ValueId table, l.Weight(l.input(1)));
  LS_TRY_ASSIGN(ValueId flat, l.Dense(ids, order));
  flat = l.graph().View(flat, {l.graph().spec(flat).elements()});
  LS_TRY_ASSIGN(flat, ToIndices(l.graph(), flat, count));
  LS_TRY_ASSIGN(const ValueId y, l.graph().Apply("embedding", {flat, table}, attrs));
  Shape shape = ids.shape();
  order.push_back(std::ssize(shape));
  shape.push_back(l.input(1).shape()[1]);
  LS_TRY_ASSIGN(const Tensor rows, l.Wrap(y, shape, order, ids.batched));
  return l.LimitIds(ids, count) ? rows : PoisonOutOfRange(l, rows, ids, count);
}

}  // namespace

void RegisterViews(Registry& registry) {
  using enum ParamType;
  registry.Add("reshape", FileOp{{}, 1, 1, LowerReshape});
  registry.Add("expand", FileOp{{}, 1, 1, LowerExpand});
  registry.Add("permute", FileOp{{Required("axes", kInts)}, 1, 1, LowerPermute});
  registry.Add("slice", FileOp{{AxisParam(), Required("start", kInt, kSizeOrZero),
                                Required("step", kInt, kSize), Required("count", kInt, kSize)},
                               1,
                               1,
                               LowerSlice});
  registry.Add("concat", FileOp{{AxisParam()}, 1, SIZE_MAX, LowerConcat});
  registry.Add("gather", FileOp{{AxisParam()}, 2, 2, LowerGather});
  registry.Add("embedding",
               FileOp{{Optional("padding_idx", kInt, kSizeOrZero)}, 2, 2, LowerEmbedding});
}

}  // namespace lockstep::imported
