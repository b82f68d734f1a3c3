// The file's ops that slide a window over images [B, C, H, W].

#include "ops/convolution.h"
#include "ops/imported/lowering.h"
#include "ops/layers/pooling.h"

namespace lockstep::imported {
namespace {

// `apply` takes and gives images [N B, H, W, C].
template <typename Apply>
TensorOrError OnImages(Lowering& l, const Apply& apply) {
  const Tensor& x = l.input();
  LS_TRY(ExpectAxes(x, 4, 4));
  LS_TRY_ASSIGN(const ValueId dense, l.Dense(x, ChannelsLast(4)));
  Shape images = Permuted(x.shape(), ChannelsLast(4));
  images[0] *= l.Samples(x.batched);
  LS_TRY_ASSIGN(const ValueId y, apply(l.graph().View(dense, images)));
  images = l.graph().spec(y).shape;
  return l.Wrap(y, {x.shape()[0], images[3], images[1], images[2]}, ChannelsLast(4), x.batched);
}

TensorOrError LowerConvolution(Lowering& l) {
  return OnImages(l, [&](ValueId x) -> absl::StatusOr<ValueId> {
    std::vector<ValueId> operands = {x};
    for (const Tensor& weight : std::span(l.inputs()).subspan(1)) {
      LS_TRY_ASSIGN(operands.emplace_back(), l.Weight(weight));
    }
    return l.graph().Apply("conv2d", operands, l.attrs());
  });
}

TensorOrError LowerTransposedConvolution(Lowering& l) {
  LS_TRY_ASSIGN(const ValueId filters, l.Weight(l.input(1)));
  return OnImages(
      l, [&](ValueId x) { return ApplyTransposedConvolution(l.graph(), x, filters, l.attrs()); });
}

TensorOrError LowerMaxPool(Lowering& l) {
  return OnImages(l, [&](ValueId x) { return ApplyMaxPool(l.graph(), x, l.attrs()); });
}

TensorOrError LowerAveragePool(Lowering& l) {
  return OnImages(l, [&](ValueId x) { return l.graph().Apply("avg_pool2d", {x}, l.attrs()); });
}

}  // namespace

void RegisterImages(Registry& registry) {
  using enum ParamType;
  constexpr Bounds kStep = {1, 4096};  // oneDNN's memory grows with the square of a stride.
  constexpr Bounds kMargin = {0, kStep.max};
  const auto window = [&](const Params& own) {
    Params params = {Required("kernel_size", kIntPair, kSize), Required("stride", kIntPair, kStep),
                     Required("padding", kIntPair, kMargin)};
    params.insert(params.end(), own.begin(), own.end());
    return params;
  };
  const Param dilation = Required("dilation", kIntPair, kStep);
  const Param groups = Required("groups", kInt, kSize);
  const Param ceil_mode = Required("ceil_mode", kBool);
  registry.Add("conv2d",
               FileOp{window({dilation, groups, Float32Param()}), 2, 3, LowerConvolution});
  registry.Add("conv_transpose2d", FileOp{window({dilation, groups, Float32Param(),
                                                  Required("output_padding", kIntPair, kMargin)}),
                                          2, 2, LowerTransposedConvolution});
  registry.Add("max_pool2d", FileOp{window({dilation, ceil_mode}), 1, 1, LowerMaxPool});
  registry.Add("avg_pool2d", FileOp{window({ceil_mode, Required("count_include_pad", kBool)}), 1, 1,
                                    LowerAveragePool});
}

}  // namespace lockstep::imported
