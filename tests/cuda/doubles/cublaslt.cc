// A double of cuBLASLt: D = epilogue(alpha op(A) op(B) + beta C), column-major. The bias has D's
// type, and D is bf16 only if A and B are.

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "tests/cuda/doubles/handles.h"
#include "tests/cuda/doubles/machine.h"
#include "tests/cuda/doubles/numbers.h"
#include "tests/cuda/doubles/range.h"

namespace lockstep::doubles {
namespace {

struct Context {
  int gpu;
};

struct Layout {
  cudaDataType type;
  int64_t rows, cols, ld;
  int32_t count = 1;
  int64_t stride = 0;

  bool operator==(const Layout&) const = default;
  bool Bf16() const { return type == CUDA_R_16BF; }
  size_t Width() const { return Bf16() ? 2 : 4; }
  size_t Bytes() const { return Start(count - 1) + ((cols - 1) * ld + rows) * Width(); }
  size_t Start(int64_t matrix) const { return matrix * stride * Width(); }
};

struct Matmul {
  cublasComputeType_t compute;
  cudaDataType_t scale;
  int32_t transa = CUBLAS_OP_N, transb = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  void* aux = nullptr;
  int64_t aux_ld = 0;
};

struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};  // Of A, B, C and D.
};

// The content of a cublasLtMatmulAlgo_t. It serves only the problem it was chosen for.
struct Algorithm {
  uint64_t fingerprint, workspace, bias_alignment;
  std::array<uint32_t, 4> alignments;
  bool rounds_parts;  // Whether it splits each sum, and keeps the parts in D's type.
};

struct Problem {
  Matmul op;
  Layout a, b, c, d;

  int64_t Depth() const { return op.transa == CUBLAS_OP_N ? a.cols : a.rows; }

  cublasStatus_t Check() const {
    for (const Layout& m : {a, b, c, d}) {
      if (m.rows < 1 || m.cols < 1 || m.ld < m.rows) return CUBLAS_STATUS_INVALID_VALUE;
      if (m.count < 1 || m.count != d.count) return CUBLAS_STATUS_INVALID_VALUE;
      if (std::max(m.cols, m.ld) > INT32_MAX || m.count > 65535) return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    // The real library takes these, but with kernels that are several times as slow.
    const auto is_unaligned = [](const Layout& m) {
      return (m.ld | m.rows | m.stride) * m.Width() % 16 != 0;
    };
    if ((a.Bf16() || op.compute == CUBLAS_COMPUTE_32F_FAST_TF32) &&
        std::min({d.rows, d.cols, Depth()}) >= 128 &&
        d.count * d.rows * d.cols * Depth() >= 1 << 27 &&
        std::ranges::any_of(std::array{a, b, d}, is_unaligned)) {
      Breach("a large product on tensor cores has rows that are not aligned to 16 bytes");
    }
    const bool ta = op.transa != CUBLAS_OP_N, tb = op.transb != CUBLAS_OP_N;
    if ((ta ? a.cols : a.rows) != d.rows || (tb ? b.rows : b.cols) != d.cols ||
        (tb ? b.cols : b.rows) != Depth() || c.rows != d.rows || c.cols != d.cols) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    const bool inputs = op.compute == CUBLAS_COMPUTE_32F
                            ? a.type == CUDA_R_32F || a.Bf16()
                            : a.type == CUDA_R_32F && op.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    const bool epilogue = op.epilogue == CUBLASLT_EPILOGUE_DEFAULT || HasGelu() || HasBias();
    if (HasGelu() && (op.aux == nullptr || op.aux_ld % 8 != 0 || op.aux_ld < d.rows))
      return CUBLAS_STATUS_INVALID_VALUE;
    const bool output = c.type == d.type && (d.type == CUDA_R_32F || d.type == a.type);
    return inputs && output && epilogue && b.type == a.type && op.scale == CUDA_R_32F
               ? CUBLAS_STATUS_SUCCESS
               : CUBLAS_STATUS_NOT_SUPPORTED;
  }

  bool HasBias() const {
    return op.epilogue == CUBLASLT_EPILOGUE_BIAS || op.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  }

  bool HasGelu() const {
    return op.epilogue == CUBLASLT_EPILOGUE_GELU_AUX ||
           op.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  }

  bool Withheld() const {
    return op.epilogue != CUBLASLT_EPILOGUE_DEFAULT && Setting("no_epilogues").has_value();
  }

  uint64_t Fingerprint() const {
    uint64_t hash = 1;
    const auto mix = [&](auto... x) { ((hash = hash * 0x100000001b3 + x), ...); };
    mix(op.compute, op.transa, op.transb, op.epilogue);
    for (const Layout& m : {a, b, c, d}) mix(m.type, m.rows, m.cols, m.ld, m.count, m.stride);
    return hash;
  }

  // No preference covers the bias: its alignment is taken from the pointer set at this time.
  Algorithm Choose(const Preference& preference) const {
    constexpr uint32_t kInOutputType =
        CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
    return {Fingerprint(), std::min<uint64_t>(preference.workspace, 4096),
            uint64_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(op.bias) | 16),
            preference.alignments, d.Bf16() && (preference.reductions & kInOutputType) != 0};
  }

  // Returns the rows of op(A) or the columns of op(B), concatenated.
  std::vector<float> Lines(const void* data, const Layout& m, bool columns) const {
    const int bits = op.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? kTf32Bits : kFp32Bits;
    std::vector<float> lines(m.rows * m.cols);
    for (int64_t j = 0; j < m.cols; ++j) {
      for (int64_t i = 0; i < m.rows; ++i) {
        lines[columns ? j * m.rows + i : i * m.cols + j] =
            Round(Load(data, j * m.ld + i, m.Bf16()), bits);
      }
    }
    return lines;
  }

  void Run(double alpha, const void* A, const void* B, double beta, const void* C, void* D,
           bool rounds_parts) const {
    constexpr int64_t kPartSize = 64;
    const std::vector<float> rows = Lines(A, a, op.transa != CUBLAS_OP_N);
    const std::vector<float> cols = Lines(B, b, op.transb == CUBLAS_OP_N);
    const int64_t depth = Depth();
    for (int64_t j = 0; j < d.cols; ++j) {
      for (int64_t i = 0; i < d.rows; ++i) {
        const float *row = &rows[i * depth], *col = &cols[j * depth];
        double sum = 0;
        for (int64_t first = 0; first < depth; first += kPartSize) {
          if (rounds_parts) sum = Round(sum, kBf16Bits);
          for (int64_t k = first; k < std::min(depth, first + kPartSize); ++k)
            sum += double{row[k]} * col[k];
        }
        sum *= alpha;
        if (beta != 0) sum += beta * Load(C, j * c.ld + i, c.Bf16());
        if (HasBias()) sum += Load(op.bias, i, d.Bf16());
        if (HasGelu()) {
          Store(op.aux, j * op.aux_ld + i, d.Bf16(), sum);
          sum *= (1 + std::tanh(std::sqrt(2 / M_PI) * (sum + 0.044715 * sum * sum * sum))) / 2;
        }
        Store(D, j * d.ld + i, d.Bf16(), sum);
      }
    }
  }
};

cublasStatus_t Describe(Problem& problem, const void* handle, const void* op,
                        const std::array<const void*, 4>& layouts) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (Handles<Context>::Find(handle)->gpu != CurrentGpu()) {
    Breach("a cuBLASLt handle is used while another device is current");
  }
  if (op == nullptr || std::ranges::count(layouts, nullptr) > 0) return CUBLAS_STATUS_INVALID_VALUE;
  const auto layout = [&](int i) { return *Handles<Layout>::Find(layouts[i]); };
  problem = {*Handles<Matmul>::Find(op), layout(0), layout(1), layout(2), layout(3)};
  return problem.Check();
}

template <typename T, typename Handle>
cublasStatus_t Create(Handle* handle, const T& object) {
  if (handle == nullptr) return CUBLAS_STATUS_INVALID_VALUE;
  Handles<T>::Create(handle, object);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Destroy(const void* handle) {
  Handles<T>::Destroy(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Set(T& field, const void* buf, size_t bytes) {
  if (buf == nullptr || bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  field = *static_cast<const T*>(buf);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return "success";
  if (status == CUBLAS_STATUS_NOT_INITIALIZED) return "not initialized";
  if (status == CUBLAS_STATUS_INVALID_VALUE) return "invalid value";
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "failed";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  return Create(lightHandle, Context{CurrentGpu()});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
  return Destroy<Context>(lightHandle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  return Create(matLayout,
                Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr,
                                                const void* buf, size_t sizeInBytes) {
  Layout& layout = *Handles<Layout>::Find(matLayout);
  if (attr == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return Set(layout.count, buf, sizeInBytes);
  if (attr != CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)
    Breach("the double lacks this layout attribute");
  return Set(layout.stride, buf, sizeInBytes);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return Destroy<Layout>(matLayout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
  return Create(matmulDesc, Matmul{computeType, scaleType});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return Destroy<Matmul>(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void* buf,
                                              size_t sizeInBytes) {
  Matmul& op = *Handles<Matmul>::Find(matmulDesc);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSA) return Set(op.transa, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSB) return Set(op.transb, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE) return Set(op.epilogue, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER) return Set(op.aux, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD) return Set(op.aux_ld, buf, sizeInBytes);
  if (attr != CUBLASLT_MATMUL_DESC_BIAS_POINTER) Breach("the double lacks this matmul attribute");
  if (IsDeviceMemory(buf, 1)) Breach("BIAS_POINTER takes the address of the pointer");
  return Set(op.bias, buf, sizeInBytes);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  return Create(pref, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return Destroy<Preference>(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void* buf, size_t sizeInBytes) {
  Preference& p = *Handles<Preference>::Find(pref);
  if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return Set(p.workspace, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return Set(p.reductions, buf, sizeInBytes);
  const int matrix = attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (matrix < 0 || matrix > 3) Breach("the double lacks this preference attribute");
  const cublasStatus_t status = Set(p.alignments[matrix], buf, sizeInBytes);
  if (!std::has_single_bit(p.alignments[matrix])) Breach("an alignment is no power of two");
  return status;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int* returnAlgoCount) {
  if (preference == nullptr || requestedAlgoCount <= 0 || heuristicResultsArray == nullptr ||
      returnAlgoCount == nullptr) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  *returnAlgoCount = 0;
  std::fill_n(heuristicResultsArray, requestedAlgoCount,
              cublasLtMatmulHeuristicResult_t{.state = CUBLAS_STATUS_NOT_INITIALIZED});
  Problem p;
  const cublasStatus_t status =
      Describe(p, lightHandle, operationDesc, {Adesc, Bdesc, Cdesc, Ddesc});
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  // cuBLASLt says that it found nothing in two ways: by an error, or by success with a count of 0.
  if (p.Withheld()) {
    return p.op.epilogue == CUBLASLT_EPILOGUE_BIAS ? status : CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const Algorithm chosen = p.Choose(*Handles<Preference>::Find(preference));
  heuristicResultsArray[0] = {.workspaceSize = chosen.workspace, .state = status, .wavesCount = 1};
  std::memcpy(&heuristicResultsArray[0].algo, &chosen, sizeof chosen);
  *returnAlgoCount = 1;
  return status;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc,
                              const void* B, cublasLtMatrixLayout_t Bdesc, const void* beta,
                              const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
  Problem p;
  const cublasStatus_t status = Describe(p, lightHandle, computeDesc, {Adesc, Bdesc, Cdesc, Ddesc});
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  Algorithm chosen = p.Choose({});
  if (algo != nullptr) std::memcpy(&chosen, algo, sizeof chosen);
  if (p.Withheld() || chosen.fingerprint != p.Fingerprint()) return CUBLAS_STATUS_NOT_SUPPORTED;

  const Range scratch{workspace, workspaceSizeInBytes};
  if (alpha == nullptr || beta == nullptr || (p.HasBias() && p.op.bias == nullptr) ||
      (C == D && p.c != p.d) || scratch.bytes < chosen.workspace || scratch.Address() % 256 != 0) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (IsDeviceMemory(alpha, 1) || IsDeviceMemory(beta, 1)) Breach("alpha and beta are host values");
  const float alpha_value = Load(alpha, 0, false), beta_value = Load(beta, 0, false);

  const Range bias{p.op.bias, p.HasBias() ? p.d.rows * p.d.Width() : 0};
  const std::array<Range, 4> matrices = {{{A, p.a.Bytes()},
                                          {B, p.b.Bytes()},
                                          {C, beta_value != 0 ? p.c.Bytes() : 0},
                                          {D, p.d.Bytes()}}};
  for (int i = 0; i < 4; ++i) {
    matrices[i].CheckOnDevice(std::string("cuBLASLt's ") + "ABCD"[i], chosen.alignments[i]);
  }
  bias.CheckOnDevice("cuBLASLt's bias", std::max<size_t>(chosen.bias_alignment, p.d.Width()));
  const Range aux{p.op.aux, p.HasGelu() ? p.d.Bytes() : 0};
  aux.CheckOnDevice("cuBLASLt's auxiliary output", 16);
  scratch.CheckOnDevice("cuBLASLt's workspace", 256);
  for (const Range& other : {matrices[0], matrices[1], C == D ? Range{} : matrices[2], bias, aux}) {
    if (other.Overlaps(matrices[3])) Breach("cuBLASLt's D overlaps an input");
    if (other.Overlaps(scratch)) Breach("cuBLASLt's workspace overlaps an input");
  }
  if (scratch.Overlaps(matrices[3])) Breach("cuBLASLt's workspace overlaps D");

  Enqueue(stream, [=] {
    Scribble(workspace, chosen.workspace);
    for (int32_t i = 0; i < p.d.count; ++i) {
      const auto at = [i](const void* batch, const Layout& m) {
        return static_cast<const char*>(batch) + m.Start(i);
      };
      p.Run(alpha_value, at(A, p.a), at(B, p.b), beta_value, at(C, p.c),
            static_cast<char*>(D) + p.d.Start(i), chosen.rounds_parts);
    }
    return true;
  });
  return status;
}

}  // extern "C"
}  // namespace lockstep::doubles
