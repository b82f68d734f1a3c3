#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_CUBLAS_PRODUCT_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_CUBLAS_PRODUCT_H_

#include <cublasLt.h>

#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {

// The part of a row-major matrix that a product uses. Its rows lie `pitch` elements apart. In a
// batch, there are `count` such parts, which lie `stride` elements apart.
struct Matrix {
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  DType dtype;
  int64_t count = 1;
  int64_t stride = 0;
};
using Matrices = std::array<Matrix, 3>;  // A, B and C.

// One product in cuBLASLt: of float32 operands into float32, or of bf16 operands into either type.
class CublasProduct {
 public:
  static constexpr int64_t kLargestBatch = 65535;

  // What cuBLASLt is to do on the way. Its ReLU is not offered, since it may turn NaN into 0.
  struct Extras {
    bool bias = false;
    bool gelu = false;  // With the approximation by tanh.
  };

  // The bias, the addend and the activation have the type of `c`, and the latter two its layout.
  struct Operands {
    const void* a;
    const void* b;
    const void* bias;
    const void* addend;  // May be null, or `c` itself.
    void* c;
    void* activation;
    void* workspace;
  };

  // Takes as many of the extras as there is an algorithm for: all, only the bias, or none.
  static absl::StatusOr<CublasProduct> Plan(const KernelSetup& setup, const Matrices& matrices,
                                            Extras wanted);

  const Extras& extras() const { return extras_; }
  int64_t workspace_bytes() const { return static_cast<int64_t>(choice_.workspaceSize); }

  absl::Status Run(const Operands& at, cudaStream_t stream) const;

 private:
  absl::Status Describe(const KernelSetup& setup, const Matrices& matrices);
  // Returns whether there is an algorithm with those extras.
  absl::StatusOr<bool> Choose(Extras extras, const Matrix& c);
  template <typename T>
  absl::Status Set(cublasLtMatmulDescAttributes_t attribute, T value) const;

  cublasLtHandle_t handle_ = nullptr;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a_, b_, c_;
  cublasLtMatmulHeuristicResult_t choice_{};
  Extras extras_;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_CUBLAS_PRODUCT_H_
