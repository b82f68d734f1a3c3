// cuBLASLt is column-major, so it sees each of our matrices transposed, and gets the operands
// swapped: C' = B' A'. Our columns are then its rows, and it adds one bias to each row. Its ReLU
// epilogue is not used, since nothing guarantees that it propagates NaN.

#include <cublasLt.h>

#include <bit>
#include <numeric>

#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

constexpr uint64_t kMostWorkspaceBytes = 32 << 20;

absl::Status CheckLt(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  const std::string message = absl::StrCat("cuBLASLt: ", cublasLtGetStatusString(status));
  return status == CUBLAS_STATUS_ALLOC_FAILED ? OutOfDeviceMemory(message)
                                              : absl::InternalError(message);
}

template <typename T, typename... Arguments>
absl::StatusOr<std::shared_ptr<T>> Create(cublasStatus_t (*create)(T**, Arguments...),
                                          cublasStatus_t (*destroy)(T*),
                                          std::type_identity_t<Arguments>... arguments) {
  T* object = nullptr;
  LS_TRY(CheckLt(create(&object, arguments...)));
  return std::shared_ptr<T>(object, destroy);
}

// The part of a row-major matrix that a product uses. Its rows lie `pitch` elements apart.
struct Matrix {
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  DType dtype;

  auto Layout() const {
    return Create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy,
                  dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F, columns, rows, pitch);
  }
};
using Matrices = std::array<Matrix, 3>;  // A, B and C.

// An operand's columns beyond what the others need are padding.
Matrices MatricesOf(const KernelSetup& setup) {
  const TensorSpec& a = setup.inputs[0];
  const TensorSpec& b = setup.inputs[1];
  const TensorSpec& c = setup.outputs[0];
  const bool flips_a = setup.attrs.GetBool("transpose_a");
  const bool flips_b = setup.attrs.GetBool("transpose_b");
  const int64_t m = c.shape[0];
  const int64_t n = std::min(c.shape[1], b.shape[flips_b ? 0 : 1]);
  const int64_t k = std::min(a.shape[flips_a ? 0 : 1], b.shape[flips_b ? 1 : 0]);
  return {{{flips_a ? k : m, flips_a ? m : k, a.shape[1], a.dtype},
           {flips_b ? n : k, flips_b ? k : n, b.shape[1], b.dtype},
           {m, n, c.shape[1], c.dtype}}};
}

// One product: of float32 operands into float32, or of bf16 operands into either type.
class Product {
 public:
  absl::Status Describe(const KernelSetup& setup, const Matrices& matrices) {
    CudaDevice::Libraries& libraries = DeviceOf(setup).libraries();
    if (const std::lock_guard lock(libraries.mutex); libraries.lt == nullptr) {
      LS_TRY_ASSIGN(libraries.lt, Create(cublasLtCreate, cublasLtDestroy));
    }
    handle_ = libraries.lt.get();

    writes_bf16_ = IsBf16(setup.outputs[0]);
    const bool uses_tf32 =
        !IsBf16(setup.inputs[0]) && DeviceOf(setup).options().precision == Precision::kTf32;
    LS_TRY_ASSIGN(a_, matrices[0].Layout());
    LS_TRY_ASSIGN(b_, matrices[1].Layout());
    LS_TRY_ASSIGN(c_, matrices[2].Layout());
    LS_TRY_ASSIGN(operation_, Create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy,
                                     uses_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                                     CUDA_R_32F));
    const auto transposition = [&](const char* key) -> int32_t {
      return setup.attrs.GetBool(key) ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    LS_TRY(Set(CUBLASLT_MATMUL_DESC_TRANSA, transposition("transpose_b")));
    return Set(CUBLASLT_MATMUL_DESC_TRANSB, transposition("transpose_a"));
  }

  // Returns whether there is an algorithm with that epilogue. The heuristics assume that every
  // operand is aligned to 256 bytes, as tensors are.
  absl::StatusOr<bool> Choose(bool has_bias) {
    static_assert(kTensorAlignment % 256 == 0);
    has_bias_ = has_bias;
    LS_TRY(Set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE,
                         has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT));
    // The heuristics read only the alignment of the bias's address, so a dummy address will do.
    if (has_bias)
      LS_TRY(Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, std::bit_cast<const void*>(kTensorAlignment)));
    LS_TRY_ASSIGN(const auto preference,
                  Create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy));
    LS_TRY(CheckLt(cublasLtMatmulPreferenceSetAttribute(
        preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kMostWorkspaceBytes,
        sizeof(kMostWorkspaceBytes))));
    if (writes_bf16_) {
      // The other schemes round the parts of a split sum to the output's type.
      constexpr uint32_t kSchemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
      LS_TRY(CheckLt(cublasLtMatmulPreferenceSetAttribute(
          preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &kSchemes,
          sizeof(kSchemes))));
    }
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(), c_.get(),
                                       c_.get(), preference.get(), 1, &choice_, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED ||
        (has_bias && status == CUBLAS_STATUS_INVALID_VALUE))
      return false;
    LS_TRY(CheckLt(status));
    return found > 0 && choice_.state == CUBLAS_STATUS_SUCCESS;
  }

  int64_t workspace_bytes() const { return static_cast<int64_t>(choice_.workspaceSize); }

  // The bias and the addend have the type of `c`. The addend may be null, or `c` itself.
  absl::Status Run(const void* a, const void* b, const void* bias, const void* addend, void* c,
                   void* workspace, cudaStream_t stream) const {
    if (has_bias_) LS_TRY(Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias));
    const float one = 1;
    const float beta = addend != nullptr ? 1 : 0;
    return CheckLt(cublasLtMatmul(handle_, operation_.get(), &one, b, b_.get(), a, a_.get(), &beta,
                                  addend != nullptr ? addend : c, c_.get(), c, c_.get(),
                                  &choice_.algo, workspace, choice_.workspaceSize, stream));
  }

 private:
  template <typename T>
  absl::Status Set(cublasLtMatmulDescAttributes_t attribute, T value) const {
    return CheckLt(cublasLtMatmulDescSetAttribute(operation_.get(), attribute,
                                                  static_cast<const void*>(&value), sizeof(T)));
  }

  cublasLtHandle_t handle_ = nullptr;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a_, b_, c_;
  cublasLtMatmulHeuristicResult_t choice_{};
  bool has_bias_ = false;
  bool writes_bf16_ = false;
};

// The fast kernels for tensor cores need rows that are aligned to 16 bytes, and are several times
// as fast. A large product therefore works on padded copies of the matrices that lack them.
bool GainsFromPadding(const KernelSetup& setup, const Matrices& matrices) {
  constexpr int64_t kLeastSide = 64;
  const auto is_large = [](const Matrix& m) { return std::min(m.rows, m.columns) >= kLeastSide; };
  return (IsBf16(setup.inputs[0]) || DeviceOf(setup).options().precision == Precision::kTf32) &&
         std::ranges::all_of(matrices, is_large);
}

KernelOrError PrepareMatmul(const KernelSetup& setup, std::string_view op) {
  const Matrices given = MatricesOf(setup);
  Matrices matrices = given;
  Scratch scratch;
  std::array<std::optional<Temporary<char>>, 3> copies;
  for (size_t i = 0; i < copies.size() && GainsFromPadding(setup, given); ++i) {
    Matrix& matrix = matrices[i];
    const auto element_bytes = static_cast<int64_t>(TensorSpec{matrix.dtype, {}}.bytes());
    if (matrix.pitch * element_bytes % 16 == 0) continue;
    matrix.pitch = DivideRoundingUp(matrix.columns, kWidest) * kWidest;
    copies[i] = scratch.Add<char>(matrix.rows * matrix.pitch * element_bytes);
  }

  Product product;
  LS_TRY(product.Describe(setup, matrices));
  const bool adds = Includes(op, "add");
  const bool has_bias = setup.inputs.size() > (adds ? 3 : 2);
  LS_TRY_ASSIGN(const bool is_fused, product.Choose(has_bias));
  if (!is_fused) {
    LS_TRY_ASSIGN(const bool exists, product.Choose(/*has_bias=*/false));
    if (!exists) {
      return absl::UnimplementedError(absl::StrCat("cuBLASLt cannot multiply ",
                                                   FormatShape(setup.inputs[0].shape), " and ",
                                                   FormatShape(setup.inputs[1].shape)));
    }
  }

  const bool rounds_bias = has_bias && is_fused && IsBf16(setup.outputs[0]);
  const bool copies_addend =
      adds && (copies[2] || setup.inputs.back().dtype != setup.outputs[0].dtype);
  const auto workspace = scratch.Add<char>(product.workspace_bytes());
  const auto rounded_bias = scratch.Add<BFloat16>(rounds_bias ? given[2].columns : 0);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    const auto padded = [&](size_t i) {
      void* const start = run.at(*copies[i]);
      return given[i].dtype == DType::kBF16 ? FloatPtr(static_cast<BFloat16*>(start))
                                            : FloatPtr(static_cast<float*>(start));
    };
    const auto copy = [&](ConstFloatPtr source, const Matrix& from, FloatPtr target,
                          const Matrix& to) {
      run.Packs(from.rows * from.columns, std::gcd(from.columns, std::gcd(from.pitch, to.pitch)),
                CopyColumns{source, target, from.columns, from.pitch, to.pitch});
    };
    const auto operand = [&](size_t i) -> const void* {
      if (!copies[i]) return run.inputs[i];
      copy(run.floats_in(i), given[i], padded(i), matrices[i]);
      return padded(i).data();
    };
    const void* const a = operand(0);
    const void* const b = operand(1);
    const FloatPtr out = run.floats_out(0);
    const FloatPtr c = copies[2] ? padded(2) : out;
    const void* addend = adds ? run.inputs.back() : nullptr;
    if (copies_addend) {
      copy(run.floats_in(run.inputs.size() - 1), given[2], c, matrices[2]);
      addend = c.data();
    }
    const Matrix& result = given[2];
    const void* bias = has_bias ? run.in(2) : nullptr;
    if (rounds_bias) {
      run.Packs(result.columns, result.columns, Cast{run.in(2), run.at(rounded_bias)});
      bias = run.at(rounded_bias);
    }
    run.Try([&] {
      return product.Run(a, b, bias, addend, c.data(), run.at(workspace), Native(run.stream));
    });
    if (copies[2]) copy(c, matrices[2], out, result);
    if (has_bias && !is_fused) {
      run.Packs(result.rows * result.pitch, std::gcd(result.columns, result.pitch),
                Epilogue{out, run.in(2), out, result.pitch, false, result.pitch - result.columns});
    }
  });
}

}  // namespace

void RegisterLinear(Registry& registry) {
  AddKernels(registry, GpuKernels().products, PrepareMatmul);
}

}  // namespace lockstep::cuda
