// cuBLASLt is column-major, so it sees each of our matrices transposed, and gets the operands
// swapped: C' = B' A'. Our columns are then its rows, and it adds one bias to each row.

#include "backends/cuda/ops/cublas_product.h"

#include <bit>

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

absl::StatusOr<std::shared_ptr<cublasLtMatrixLayoutOpaque_t>> LayoutOf(const Matrix& m) {
  LS_TRY_ASSIGN(auto layout, Create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy,
                                    m.dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F, m.columns,
                                    m.rows, m.pitch));
  if (m.count == 1) return layout;
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    return CheckLt(
        cublasLtMatrixLayoutSetAttribute(layout.get(), attribute, &value, sizeof(value)));
  };
  LS_TRY(set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(m.count)));
  LS_TRY(set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, m.stride));
  return layout;
}

}  // namespace

template <typename T>
absl::Status CublasProduct::Set(cublasLtMatmulDescAttributes_t attribute, T value) const {
  return CheckLt(cublasLtMatmulDescSetAttribute(operation_.get(), attribute,
                                                static_cast<const void*>(&value), sizeof(T)));
}

absl::StatusOr<CublasProduct> CublasProduct::Plan(const KernelSetup& setup,
                                                  const Matrices& matrices, Extras wanted) {
  for (const Extras extras : {wanted, Extras{.bias = wanted.bias}, Extras()}) {
    CublasProduct product;
    LS_TRY(product.Describe(setup, matrices));
    LS_TRY_ASSIGN(const bool exists, product.Choose(extras, matrices[2]));
    if (exists) return product;
  }
  return absl::UnimplementedError(absl::StrCat("cuBLASLt cannot multiply ",
                                               FormatShape(setup.inputs[0].shape), " and ",
                                               FormatShape(setup.inputs[1].shape)));
}

absl::Status CublasProduct::Describe(const KernelSetup& setup, const Matrices& matrices) {
  CudaDevice::Libraries& libraries = DeviceOf(setup).libraries();
  if (const std::lock_guard lock(libraries.mutex); libraries.lt == nullptr) {
    LS_TRY_ASSIGN(libraries.lt, Create(cublasLtCreate, cublasLtDestroy));
  }
  handle_ = libraries.lt.get();

  const bool uses_tf32 =
      !IsBf16(setup.inputs[0]) && DeviceOf(setup).options().precision == Precision::kTf32;
  LS_TRY_ASSIGN(a_, LayoutOf(matrices[0]));
  LS_TRY_ASSIGN(b_, LayoutOf(matrices[1]));
  LS_TRY_ASSIGN(c_, LayoutOf(matrices[2]));
  LS_TRY_ASSIGN(operation_,
                Create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy,
                       uses_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto transposition = [&](const char* key) -> int32_t {
    return setup.attrs.GetBool(key) ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  LS_TRY(Set(CUBLASLT_MATMUL_DESC_TRANSA, transposition("transpose_b")));
  return Set(CUBLASLT_MATMUL_DESC_TRANSB, transposition("transpose_a"));
}

absl::StatusOr<bool> CublasProduct::Choose(Extras extras, const Matrix& c) {
  // The heuristics assume that the matrices are aligned as tensors are. Of the other addresses they
  // read only the alignment, so a dummy will do.
  static_assert(kTensorAlignment % 256 == 0);
  const auto* const dummy = std::bit_cast<const void*>(kTensorAlignment);
  extras_ = extras;
  const uint32_t epilogue = (extras.bias ? uint32_t{CUBLASLT_EPILOGUE_BIAS} : 0) |
                            (extras.gelu ? uint32_t{CUBLASLT_EPILOGUE_GELU_AUX} : 0);
  if (epilogue != 0) LS_TRY(Set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue));
  if (extras.bias) LS_TRY(Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, dummy));
  if (extras.gelu) {
    LS_TRY(Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, dummy));
    LS_TRY(Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, c.pitch));
  }
  LS_TRY_ASSIGN(const auto preference,
                Create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy));
  LS_TRY(CheckLt(cublasLtMatmulPreferenceSetAttribute(
      preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kMostWorkspaceBytes,
      sizeof(kMostWorkspaceBytes))));
  if (c.dtype == DType::kBF16) {
    // The other schemes round the parts of a split sum to the output's type.
    constexpr uint32_t kSchemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    LS_TRY(CheckLt(cublasLtMatmulPreferenceSetAttribute(preference.get(),
                                                        CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                                        &kSchemes, sizeof(kSchemes))));
  }
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(), c_.get(),
                                     c_.get(), preference.get(), 1, &choice_, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED ||
      (epilogue != 0 && status == CUBLAS_STATUS_INVALID_VALUE))
    return false;
  LS_TRY(CheckLt(status));
  return found > 0 && choice_.state == CUBLAS_STATUS_SUCCESS;
}

absl::Status CublasProduct::Run(const Operands& at, cudaStream_t stream) const {
  if (extras_.bias) LS_TRY(Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, at.bias));
  // To cuBLASLt, the activation is the result, and the product is an auxiliary output.
  if (extras_.gelu) LS_TRY(Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, at.c));
  void* const result = extras_.gelu ? at.activation : at.c;
  const float one = 1;
  const float beta = at.addend != nullptr ? 1 : 0;
  return CheckLt(cublasLtMatmul(handle_, operation_.get(), &one, at.b, b_.get(), at.a, a_.get(),
                                &beta, at.addend != nullptr ? at.addend : result, c_.get(), result,
                                c_.get(), &choice_.algo, at.workspace, choice_.workspaceSize,
                                stream));
}

}  // namespace lockstep::cuda
