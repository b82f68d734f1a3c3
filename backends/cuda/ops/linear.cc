#include <numeric>

#include "backends/cuda/kernels/elementwise.h"
#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/ops/cublas_product.h"

namespace lockstep::cuda {
namespace {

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

// One matrix of a product, or its copy with longer rows.
class StagedMatrix {
 public:
  StagedMatrix(const Matrix& given, bool aligns, Scratch& scratch) : given_(given), used_(given) {
    const int64_t element_bytes = given.dtype == DType::kBF16 ? 2 : 4;
    if (!aligns || given.pitch * element_bytes % 16 == 0) return;
    used_.pitch = DivideRoundingUp(given.columns, kWidest) * kWidest;
    copy_ = scratch.Add<char>(given.rows * used_.pitch * element_bytes);
  }

  const Matrix& used() const { return used_; }
  bool is_copy() const { return copy_.has_value(); }

  const void* Input(KernelRun& run, size_t index) const {
    if (!copy_) return run.inputs[index];
    CopyIn(run, run.floats_in(index), Padded(run));
    return Padded(run).data();
  }
  FloatPtr Output(const KernelRun& run) const { return copy_ ? Padded(run) : run.floats_out(0); }

  void CopyIn(KernelRun& run, ConstFloatPtr source, FloatPtr target) const {
    Copy(run, {source, target, given_.columns, given_.pitch, used_.pitch});
  }
  void CopyOut(KernelRun& run) const {
    if (copy_)
      Copy(run, {Padded(run), run.floats_out(0), given_.columns, used_.pitch, given_.pitch});
  }

 private:
  FloatPtr Padded(const KernelRun& run) const {
    void* const start = run.at(*copy_);
    return given_.dtype == DType::kBF16 ? FloatPtr(static_cast<BFloat16*>(start))
                                        : FloatPtr(static_cast<float*>(start));
  }
  void Copy(KernelRun& run, const CopyColumns& body) const {
    run.Packs(given_.rows * given_.columns, std::gcd(given_.columns, given_.pitch), body);
  }

  Matrix given_;
  Matrix used_;
  std::optional<Temporary<char>> copy_;
};

// The fast kernels for tensor cores need rows that are aligned to 16 bytes, and are several times
// as fast. A large product therefore works on padded copies of the matrices that lack them.
bool GainsFromPadding(const KernelSetup& setup, const Matrices& matrices) {
  constexpr int64_t kLeastSide = 64;
  const auto is_large = [](const Matrix& m) { return std::min(m.rows, m.columns) >= kLeastSide; };
  return (IsBf16(setup.inputs[0]) || DeviceOf(setup).options().precision == Precision::kTf32) &&
         std::ranges::all_of(matrices, is_large);
}

// cuBLASLt's GELU is exact enough only for bf16, and is faster than a separate kernel only on
// Hopper.
absl::StatusOr<bool> GainsFromGeluEpilogue(const KernelSetup& setup) {
  LS_TRY_ASSIGN(const int major, AttributeOf(DeviceOf(setup), cudaDevAttrComputeCapabilityMajor));
  return major == 9 && std::ranges::all_of(setup.outputs, IsBf16) &&
         setup.outputs[0].shape[1] % kWidest == 0;
}

KernelOrError PrepareMatmul(const KernelSetup& setup, std::string_view op) {
  const Matrices given = MatricesOf(setup);
  const bool aligns = GainsFromPadding(setup, given);
  Scratch scratch;
  const StagedMatrix a(given[0], aligns, scratch);
  const StagedMatrix b(given[1], aligns, scratch);
  const StagedMatrix c(given[2], aligns, scratch);
  const bool adds = Includes(op, "add");
  const bool activates = Includes(op, "gelu_tanh");
  const bool has_bias = setup.inputs.size() > (adds ? 3 : 2);
  LS_TRY_ASSIGN(const bool fuses_gelu, GainsFromGeluEpilogue(setup));
  LS_TRY_ASSIGN(const CublasProduct product,
                CublasProduct::Plan(setup, {a.used(), b.used(), c.used()},
                                    {has_bias, activates && fuses_gelu}));

  const Matrix result = given[2];
  const bool rounds_bias = product.extras().bias && result.dtype == DType::kBF16;
  const bool copies_addend = adds && (c.is_copy() || setup.inputs.back().dtype != result.dtype);
  const auto workspace = scratch.Add<char>(product.workspace_bytes());
  const auto rounded_bias = scratch.Add<BFloat16>(rounds_bias ? result.columns : 0);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    CublasProduct::Operands at = {.a = a.Input(run, 0),
                                  .b = b.Input(run, 1),
                                  .bias = has_bias ? run.in(2) : nullptr,
                                  .addend = adds ? run.inputs.back() : nullptr,
                                  .c = c.Output(run).data(),
                                  .activation = run.outputs.back(),
                                  .workspace = run.at(workspace)};
    if (copies_addend) {
      c.CopyIn(run, run.floats_in(run.inputs.size() - 1), c.Output(run));
      at.addend = at.c;
    }
    if (rounds_bias) {
      run.Packs(result.columns, result.columns, Cast{run.in(2), run.at(rounded_bias)});
      at.bias = run.at(rounded_bias);
    }
    run.Try([&] { return product.Run(at, Native(run.stream)); });
    c.CopyOut(run);

    const FloatPtr out = run.floats_out(0);
    const int64_t count = result.rows * result.pitch;
    if (has_bias && !product.extras().bias) {
      run.Packs(count, std::gcd(result.columns, result.pitch),
                Epilogue{out, run.in(2), out, result.pitch, false, result.pitch - result.columns});
    }
    if (activates && !product.extras().gelu) {
      run.Packs(count, count,
                Elementwise{Formula::kGeluTanh, Formula::kNone, out, {}, {}, run.floats_out(1)});
    }
  });
}

}  // namespace

void RegisterLinear(Registry& registry) {
  AddKernels(registry, GpuKernels().products, PrepareMatmul);
}

}  // namespace lockstep::cuda
