#ifndef LOCKSTEP_OPS_CONVOLUTION_H_
#define LOCKSTEP_OPS_CONVOLUTION_H_

#include "core/base/attrs.h"
#include "core/base/status.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

struct ConvolutionSpecs {
  TensorSpec input;
  TensorSpec filters;
  TensorSpec output;
};

// `input` is [N, H, W, C]. Fails if the attributes do not fit it.
absl::StatusOr<ConvolutionSpecs> DescribeConvolution(const Shape& input, int64_t out_channels,
                                                     const Attrs& attrs);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_CONVOLUTION_H_
