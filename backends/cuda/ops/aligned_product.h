// cuBLASLt's fast kernels for tensor cores need every matrix's rows to be aligned to 16 bytes, and
// to be a multiple of that long. The others are several times as slow. A large product therefore
// works on padded copies of matrices with unaligned rows, and does the ends of odd rows apart.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_ALIGNED_PRODUCT_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_ALIGNED_PRODUCT_H_

#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/ops/cublas_product.h"

namespace lockstep::cuda {

// The product of a kernel's inputs 0 and 1, into its output 0. An operand's columns beyond what the
// others need are padding. Operands with three axes are batches of matrices.
class AlignedProduct {
 public:
  static absl::StatusOr<AlignedProduct> Plan(const KernelSetup& setup, CublasProduct::Extras wanted,
                                             Scratch& scratch);

  // Those of the wanted extras that Run applies. The activation goes to the last output.
  CublasProduct::Extras extras() const { return pieces_.front().product.extras(); }
  // What makes it slower than it could be, if anything, for Kernel::fallbacks.
  const std::string& fallback() const { return fallback_; }
  const Matrix& result() const { return matrices_[2].given; }

  // `bias` has the result's type. The addend may be null.
  void Run(KernelRun& run, const void* bias, ConstFloatPtr addend) const;

 private:
  struct Staged {
    FloatPtr Copy(const KernelRun& run) const;
    void CopyRows(KernelRun& run, const CopyColumns& body) const;

    Matrix given;
    Matrix used;
    std::optional<Temporary<char>> copy;  // If `used` has another pitch.
  };
  struct Piece {
    CublasProduct product;
    std::array<int64_t, 3> offsets;  // In bytes.
    bool continues;                  // Whether it adds to an earlier piece's result.
  };

  std::array<Staged, 3> matrices_;
  std::vector<Piece> pieces_;
  Temporary<char> workspace_;
  std::string fallback_;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_ALIGNED_PRODUCT_H_
