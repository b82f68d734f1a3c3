// The file's ops on elements and along axes, and its random draws.

#include "ops/dropout.h"
#include "ops/imported/lowering.h"

namespace lockstep::imported {
namespace {

TensorOrError LowerMap(Lowering& l) { return l.Map(l.attrs().GetString("function"), l.inputs()); }

TensorOrError LowerReduce(Lowering& l) {
  return l.Reduce(l.attrs().GetString("kind"), l.input(), l.attrs().GetInts("axes"));
}

// `apply` takes the dense input and the place of the node's axis in it.
template <typename Apply>
TensorOrError AlongAxis(Lowering& l, const Apply& apply) {
  LS_TRY_ASSIGN(const int64_t axis, l.Axis());
  const AxisOrder order = OrderOf(l.input().view);
  const int64_t place = 1 + PlaceOf(order, axis);
  LS_TRY_ASSIGN(const ValueId x, l.Dense(l.input(), order));
  LS_TRY_ASSIGN(const ValueId y, apply(x, place));
  Shape shape = l.input().shape();
  shape[axis] = l.graph().spec(y).shape[place];
  return l.Wrap(y, shape, order, l.input().batched);
}

TensorOrError LowerCumulativeSum(Lowering& l) {
  return AlongAxis(l, [&](ValueId x, int64_t axis) { return CumulativeSum(l.graph(), x, axis); });
}

TensorOrError LowerResample(Lowering& l) {
  const SparseMatrix matrix = {l.attrs().GetInts("starts"), l.attrs().GetInts("columns"),
                               l.attrs().GetFloats("weights")};
  return AlongAxis(l,
                   [&](ValueId x, int64_t axis) { return Resample(l.graph(), x, axis, matrix); });
}

TensorOrError LowerSoftmax(Lowering& l, bool takes_log) {
  LS_TRY_ASSIGN(const int64_t axis, l.Axis());
  LS_TRY_ASSIGN(Tensor largest, l.Reduce("max", l.input(), {axis}));
  LS_TRY_ASSIGN(largest, l.Map("detach", {largest}));
  LS_TRY_ASSIGN(const Tensor shifted, l.Map("sub", {l.input(), largest}));
  LS_TRY_ASSIGN(const Tensor powers, l.Map("exp", {shifted}));
  LS_TRY_ASSIGN(const Tensor sums, l.Reduce("sum", powers, {axis}));
  if (!takes_log) return l.Map("div", {powers, sums});
  LS_TRY_ASSIGN(const Tensor logs, l.Map("log", {sums}));
  return l.Map("sub", {shifted, logs});
}

TensorOrError DrawNumbers(Lowering& l, std::string_view kind, bool per_sample) {
  LS_TRY_ASSIGN(const ValueId y,
                Draw(l.graph(), kind, {l.Samples(per_sample), NumElements(l.shape())},
                     l.AsLayer().draw_position(), l.index(), per_sample));
  return l.Wrap(y, l.shape(), RowMajor(l.shape().size()), per_sample);
}

// All samples share one mask, as when weights are dropped.
TensorOrError DropForAllSamples(Lowering& l, double p) {
  LS_TRY_ASSIGN(const Tensor rate, l.Number(p));
  LS_TRY_ASSIGN(const Tensor scale, l.Number(DropoutScale(p)));
  LS_TRY_ASSIGN(Tensor mask, DrawNumbers(l, "uniform", /*per_sample=*/false));
  LS_TRY_ASSIGN(mask, l.Map("le", {rate, mask}));
  LS_TRY_ASSIGN(mask, l.Map("mul", {mask, scale}));
  return l.Map("mul", {l.input(), mask});
}

TensorOrError LowerDropout(Lowering& l) {
  const double p = l.attrs().GetFloat("p");
  if (p == 0) return l.input();
  if (!l.attrs().GetBool("per_sample")) return DropForAllSamples(l, p);
  const AxisOrder order = OrderOf(l.input().view);
  LS_TRY_ASSIGN(const ValueId x, l.Dense(l.input(), order, /*batched=*/true));
  LS_TRY_ASSIGN(const ValueId y, l.graph().Apply("dropout", {x, l.AsLayer().draw_position()},
                                                 l.attrs().With("layer", l.index())));
  return l.Wrap(y, l.input().shape(), order, /*batched=*/true);
}

TensorOrError LowerRandom(Lowering& l) {
  return DrawNumbers(l, l.attrs().GetString("kind"), l.attrs().GetBool("per_sample"));
}

}  // namespace

void RegisterArithmetic(Registry& registry) {
  using enum ParamType;
  registry.Add("map", FileOp{{Required("function", kString)}, 1, 3, LowerMap});
  registry.Add(
      "reduce",
      FileOp{
          {Required("kind", kString), Required("axes", kInts, kNonNegative)}, 1, 1, LowerReduce});
  registry.Add("cumsum", FileOp{{AxisParam()}, 1, 1, LowerCumulativeSum});
  registry.Add("resample", FileOp{{AxisParam(), Required("starts", kInts),
                                   Required("columns", kInts), Required("weights", kFloats)},
                                  1,
                                  1,
                                  LowerResample});
  for (const bool takes_log : {false, true}) {
    registry.Add(
        takes_log ? "log_softmax" : "softmax",
        FileOp{{AxisParam()}, 1, 1, [=](Lowering& l) { return LowerSoftmax(l, takes_log); }});
  }
  registry.Add(
      "dropout",
      FileOp{
          {Required("p", kFloat, kZeroToOne), Required("per_sample", kBool)}, 1, 1, LowerDropout});
  registry.Add(
      "random",
      FileOp{{Required("kind", kString), Required("per_sample", kBool)}, 0, 0, LowerRandom});
}

}  // namespace lockstep::imported
