// All that Lockstep asks of cuDNN. cudnn_library.cc implements it with NVIDIA's cudnn-frontend, and
// the tests' doubles replace that one file.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_LIBRARY_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_LIBRARY_H_

#include <cuda_runtime_api.h>

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "absl/status/statusor.h"

namespace lockstep::cuda {

// Attention over bf16 tensors, or its gradient. The sizes and strides are as in `Attention`.
struct CudnnAttention {
  // These index a plan's addresses. Those that a problem does not use may be null.
  enum Operand {
    kQ,
    kK,
    kV,
    kY,
    kStatistics,
    kDy,
    kDq,
    kDk,
    kDv,
    kSeed,    // An int64. Equal seeds and offsets give equal masks, forward and backward.
    kOffset,  // An int64.
    // Both are int32 [samples, length], and give the first and the last position of each
    // position's segment.
    kSegmentFirsts,
    kSegmentLasts,
    kOperands
  };

  auto operator<=>(const CudnnAttention&) const = default;

  bool is_gradient;
  int64_t samples, length, heads, kv_heads, head_dim;
  int64_t q_stride, kv_stride;
  bool causal;
  int64_t window;
  bool segmented;
  float scale;
  float dropout;  // The probability that a weight is dropped.
};

// A convolution or one of its gradients, over three channels-last tensors of one type.
struct CudnnConvolution {
  // These index `shapes` and a plan's addresses. A gradient has its tensor's role.
  enum Role { kInput, kFilters, kOutput };
  enum class Math { kFp32, kTf32, kBf16 };
  using PerAxis = std::array<int64_t, 2>;

  auto operator<=>(const CudnnConvolution&) const = default;

  Role result;  // It is computed from the other two.
  Math math;
  bool deterministic;
  std::array<std::array<int64_t, 4>, 3> shapes;  // Each is [N, H, W, C].
  PerAxis pad_begin, pad_end, stride, dilation;
};

using CudnnProblem = std::variant<CudnnAttention, CudnnConvolution>;

// A handle of cuDNN. One thread at a time may use it and its plans, and it must outlive them.
class Cudnn {
 public:
  class Plan {
   public:
    virtual ~Plan() = default;

    virtual std::string engine() const = 0;  // cuDNN's name for the engine and its settings.
    virtual int64_t workspace_bytes() const = 0;
    virtual absl::Status Run(cudaStream_t stream, std::span<const void* const> addresses,
                             void* workspace) = 0;
  };

  // Opens a handle on the current GPU.
  static absl::StatusOr<std::unique_ptr<Cudnn>> Open();
  // Plans for a GPU that need not be present, which `description` gives in cuDNN's JSON. `sm` is
  // its compute capability, such as 90. These plans cannot run.
  static absl::StatusOr<std::unique_ptr<Cudnn>> ForDescribedGpu(std::string_view description,
                                                                int sm);

  virtual ~Cudnn() = default;

  // Takes the first engine of cuDNN's heuristics that suits the problem, and compiles it if need
  // be. If there is none, the error is UNIMPLEMENTED and gives cuDNN's reason.
  virtual absl::StatusOr<std::unique_ptr<Plan>> MakePlan(const CudnnProblem& problem) = 0;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_LIBRARY_H_
