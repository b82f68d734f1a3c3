// The file's normalizations.

#include "ops/imported/lowering.h"
#include "ops/layers/normalization.h"
#include "ops/op_helpers.h"

namespace lockstep::imported {
namespace {

// Appends the node's inputs from `first` up to `end` as vectors of `size`.
absl::Status AppendVectors(Lowering& l, size_t first, size_t end, int64_t size,
                           std::vector<ValueId>& operands) {
  for (size_t i = first; i < end; ++i) {
    LS_TRY_ASSIGN(const Tensor flat, l.Reshape(l.input(i), {size}));
    LS_TRY_ASSIGN(operands.emplace_back(), l.Weight(flat));
  }
  return absl::OkStatus();
}

TensorOrError LowerRowNorm(Lowering& l, std::string_view op) {
  const Tensor& x = l.input();
  const size_t axes = l.attrs().GetInt("axes");
  LS_TRY(ExpectAxes(x, axes));
  const AxisOrder order = EndingRowMajor(OrderOf(x.view), axes);
  LS_TRY_ASSIGN(const ValueId dense, l.Dense(x, order));
  std::vector<ValueId> operands = {AsMatrix(l.graph(), dense, 1 + x.rank() - axes)};
  LS_TRY(AppendVectors(l, 1, l.inputs().size(), l.graph().spec(operands[0]).shape[1], operands));
  const Attrs attrs = {
      {"eps", l.attrs().Get("eps")}, {"affine_inputs", std::ssize(operands) - 1}, {"fixed", false}};
  LS_TRY_ASSIGN(const ValueId y, l.graph().Apply(op, operands, attrs));
  return l.Wrap(y, x.shape(), order, x.batched);
}

// Returns the running mean, variance and counter, which are the node's inputs from `first` on.
absl::StatusOr<std::vector<ValueId>> RunningStatistics(Lowering& l, size_t first,
                                                       int64_t channels) {
  const Specs expected = {F32({channels}), F32({channels}), {DType::kI64, {}}};
  std::vector<ValueId> state;
  for (size_t i = first; i < l.inputs().size(); ++i) {
    const Variable* variable = l.VariableAt(i);
    if (variable == nullptr || variable->is_parameter || l.inputs().size() != first + 3 ||
        variable->spec != expected[i - first] || (i == first + 1 && variable->value == state[0])) {
      return Invalid("it can update only its own running statistics");
    }
    state.push_back(variable->value);
  }
  return state;
}

// A job's `freeze` fixes the statistics, as it does for a layer. A parameter that needs no gradient
// does not, as in PyTorch.
bool JobFreezesStatistics(const Lowering& l, size_t first_statistic) {
  const auto is_frozen = [&](size_t input) {
    return l.VariableAt(input) != nullptr && l.IsFrozenByJob(*l.VariableAt(input));
  };
  return is_frozen(first_statistic) || is_frozen(first_statistic + 1) ||
         (first_statistic == 3 && is_frozen(1) && is_frozen(2));
}

TensorOrError LowerBatchNorm(Lowering& l) {
  const Tensor& x = l.input();
  LS_TRY(ExpectAxes(x, 2));
  const int64_t channels = x.shape()[1];
  const int64_t affine = l.attrs().GetInt("affine_inputs");
  const size_t first_statistic = 1 + affine;
  const bool has_statistics = l.inputs().size() >= first_statistic + 2;
  bool fixed = l.attrs().GetBool("fixed");
  if (l.inputs().size() < first_statistic || (fixed && !has_statistics))
    return Invalid("it lacks operands");
  fixed |= has_statistics && JobFreezesStatistics(l, first_statistic);

  const bool batched = x.batched || l.attrs().GetBool("over_batch");
  const AxisOrder order = ChannelsLast(x.rank());
  LS_TRY_ASSIGN(const ValueId dense, l.Dense(x, order, batched));
  std::vector<ValueId> operands = {AsMatrix(l.graph(), dense, x.rank())};
  LS_TRY(AppendVectors(l, 1, first_statistic + (fixed ? 2 : 0), channels, operands));
  const Attrs attrs = {{"eps", l.attrs().Get("eps")}, {"affine_inputs", affine}, {"fixed", fixed}};
  ValueId y = -1;
  if (fixed || (!batched && !has_statistics)) {
    LS_TRY_ASSIGN(y, l.graph().Apply("batch_norm", operands, attrs));
  } else {
    LayerContext layer = l.AsLayer();
    LS_TRY_ASSIGN(const auto state, RunningStatistics(l, first_statistic, channels));
    if (!batched || (!state.empty() && !layer.training()))
      return Invalid("it can update its statistics only in training, and only from the batch");
    layer.MixSamples(/*needs_several=*/NumElements(x.shape()) == channels);
    LS_TRY_ASSIGN(y, NormalizeOverBatch(layer, operands, attrs, state));
  }
  return l.Wrap(y, x.shape(), order, batched);
}

// Returns the mean of each group of `x`, which is [B, G, C / G, P]. The long axis goes first.
TensorOrError MeanOfGroups(Lowering& l, const Tensor& x) {
  const auto count = static_cast<double>(x.shape()[2] * x.shape()[3]);
  LS_TRY_ASSIGN(const Tensor share, l.Number(1 / count));
  LS_TRY_ASSIGN(Tensor sums, l.Reduce("sum", x, {3}));
  LS_TRY_ASSIGN(sums, l.Reduce("sum", sums, {2}));
  return l.Map("mul", {sums, share});
}

TensorOrError LowerGroupNorm(Lowering& l) {
  const Shape& shape = l.input().shape();
  LS_TRY(ExpectAxes(l.input(), 2));
  const int64_t groups = l.attrs().GetInt("groups");
  const Shape channels = {groups, shape[1] / groups, 1};
  const int64_t pixels = NumElements(shape) / shape[0] / shape[1];
  if (shape[1] % groups != 0) return Invalid("its groups do not divide its channels");
  LS_TRY_ASSIGN(const Tensor x, l.Reshape(l.input(), {shape[0], groups, channels[1], pixels}));
  LS_TRY_ASSIGN(const Tensor weight, l.Reshape(l.input(1), channels));
  LS_TRY_ASSIGN(const Tensor bias, l.Reshape(l.input(2), channels));
  LS_TRY_ASSIGN(const Tensor eps, l.Number(l.attrs().GetFloat("eps")));

  LS_TRY_ASSIGN(const Tensor mean, MeanOfGroups(l, x));
  LS_TRY_ASSIGN(const Tensor centred, l.Map("sub", {x, mean}));
  LS_TRY_ASSIGN(const Tensor squares, l.Map("square", {centred}));
  LS_TRY_ASSIGN(Tensor scale, MeanOfGroups(l, squares));
  LS_TRY_ASSIGN(scale, l.Map("add", {scale, eps}));
  LS_TRY_ASSIGN(scale, l.Map("rsqrt", {scale}));
  LS_TRY_ASSIGN(scale, l.Map("mul", {scale, weight}));
  LS_TRY_ASSIGN(const Tensor y, l.Map("mul_add", {centred, scale, bias}));
  return l.Reshape(y, shape);
}

}  // namespace

void RegisterNorms(Registry& registry) {
  using enum ParamType;
  const Param eps = Required("eps", kFloat, kNonNegative);
  const Params row_norm = {eps, Required("axes", kInt, kSize)};
  registry.Add("layer_norm",
               FileOp{row_norm, 1, 3, [](Lowering& l) { return LowerRowNorm(l, "layer_norm"); }});
  registry.Add("rms_norm",
               FileOp{row_norm, 1, 2, [](Lowering& l) { return LowerRowNorm(l, "rms_norm"); }});
  registry.Add("batch_norm", FileOp{{eps, Required("momentum", kFloat, kZeroToOne),
                                     Required("affine_inputs", kInt, {0, 2}),
                                     Required("fixed", kBool), Required("over_batch", kBool)},
                                    1,
                                    6,
                                    LowerBatchNorm});
  registry.Add("group_norm", FileOp{{eps, Required("groups", kInt, kSize)}, 3, 3, LowerGroupNorm});
}

}  // namespace lockstep::imported
