// Puts together graphs of several operations, which cuDNN fuses if it knows their pattern.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_GRAPH_BUILDER_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_GRAPH_BUILDER_H_

#include <optional>
#include <vector>

#include "backends/cuda/ops/cudnn_descriptor.h"

namespace lockstep::cuda {

// A tensor with four axes.
struct GraphTensor {
  Descriptor descriptor;
  Shape sizes;
  Shape strides;
};

// Each method that adds an operation returns that operation's result.
class CudnnGraphBuilder {
 public:
  // `id` is the tensor's index in CudnnPlan::Run's addresses. Without `strides` it is contiguous.
  static GraphTensor Stored(int64_t id, const Shape& sizes, cudnnDataType_t type,
                            Shape strides = {});
  static GraphTensor Scalar(int64_t id);  // A float32 on the host.
  // A virtual tensor exists only inside the fused kernel.
  GraphTensor Virtual(const Shape& sizes, cudnnDataType_t type = CUDNN_DATA_FLOAT,
                      Shape strides = {});

  // If `b` has fewer heads than `a`, several heads of `a` share one of `b`.
  GraphTensor Product(const GraphTensor& a, const GraphTensor& b, GraphTensor result);
  // Reduces along the axes on which `result` is shorter than `x`.
  GraphTensor Reduce(cudnnReduceTensorOp_t how, const GraphTensor& x, GraphTensor result);
  // Swaps the last two axes.
  GraphTensor Transposed(const GraphTensor& x, cudnnDataType_t type);

  // Applies a pointwise operation in float32. By default the result is a virtual tensor with the
  // first input's sizes.
  GraphTensor Apply(cudnnPointwiseMode_t mode, const std::vector<GraphTensor>& inputs,
                    std::optional<GraphTensor> result = std::nullopt);
  // Selects `x` on and below the diagonal, and `other` above it.
  GraphTensor LowerTriangle(const GraphTensor& x, const GraphTensor& other);

  std::span<const Descriptor> operations() const { return operations_; }

 private:
  static Descriptor Formula(cudnnPointwiseMode_t mode, cudnnDataType_t precision);
  GraphTensor AddPointwise(Descriptor formula, const std::vector<GraphTensor>& inputs,
                           GraphTensor result);

  std::vector<Descriptor> operations_;
  int64_t next_virtual_id_ = 100;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_GRAPH_BUILDER_H_
