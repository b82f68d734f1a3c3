#ifndef LOCKSTEP_OPS_CONVOLUTION_H_
#define LOCKSTEP_OPS_CONVOLUTION_H_

#include "core/graph/graph.h"

namespace lockstep {

struct ConvolutionSpecs {
  TensorSpec input;
  TensorSpec filters;
  TensorSpec output;
};

// `input` is [N, H, W, C]. Fails if the attributes do not fit it.
absl::StatusOr<ConvolutionSpecs> DescribeConvolution(const Shape& input, int64_t out_channels,
                                                     const Attrs& attrs);

// PyTorch's conv_transpose2d, without a bias. `x` is [N, H, W, C], and `filters` is
// [C, O / groups, KH, KW]. `attrs` has `groups`, and the pairs kernel_size, stride, padding,
// dilation and output_padding.
absl::StatusOr<ValueId> ApplyTransposedConvolution(Graph& graph, ValueId x, ValueId filters,
                                                   const Attrs& attrs);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_CONVOLUTION_H_
