#include <numeric>

#include "backends/cuda/kernels/elementwise.h"
#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/ops/aligned_product.h"
#include "backends/cuda/ops/recurrent.h"

namespace lockstep::cuda {
namespace {

// cuBLASLt's GELU is exact enough only for bf16, and is faster than a separate kernel only on
// Hopper.
absl::StatusOr<bool> GainsFromGeluEpilogue(const KernelSetup& setup) {
  LS_TRY_ASSIGN(const int major, AttributeOf(DeviceOf(setup), cudaDevAttrComputeCapabilityMajor));
  return major == 9 && std::ranges::all_of(setup.outputs, IsBf16) &&
         setup.outputs[0].shape[1] % kWidest == 0;
}

KernelOrError PrepareMatmul(const KernelSetup& setup, std::string_view op) {
  const bool adds = Includes(op, "add");
  const bool activates = Includes(op, "gelu_tanh");
  const bool has_bias = setup.inputs.size() > (adds ? 3 : 2);
  LS_TRY_ASSIGN(const bool fuses_gelu, GainsFromGeluEpilogue(setup));
  Scratch scratch;
  LS_TRY_ASSIGN(const AlignedProduct product,
                AlignedProduct::Plan(setup, {has_bias, activates && fuses_gelu}, scratch));
  const Matrix result = product.result();
  const bool rounds_bias = product.extras().bias && result.dtype == DType::kBF16;
  const auto rounded_bias = scratch.Add<BFloat16>(rounds_bias ? result.columns : 0);
  const auto launch = [=](KernelRun& run) {
    const void* bias = has_bias ? run.in(2) : nullptr;
    if (rounds_bias) {
      run.Packs(result.columns, result.columns, Cast{run.in(2), run.at(rounded_bias)});
      bias = run.at(rounded_bias);
    }
    product.Run(run, bias, adds ? run.floats_in(run.inputs.size() - 1) : ConstFloatPtr());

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
  };
  return WithNotes(MakeKernel(setup, scratch, launch), {product.fallback()});
}

KernelOrError PrepareBatchedMatmul(const KernelSetup& setup) {
  Scratch scratch;
  LS_TRY_ASSIGN(const AlignedProduct product, AlignedProduct::Plan(setup, {}, scratch));
  return WithNotes(
      MakeKernel(setup, scratch, [=](KernelRun& run) { product.Run(run, nullptr, {}); }),
      {product.fallback()});
}

}  // namespace

void RegisterLinear(Registry& registry) {
  AddKernels(registry, GpuKernels().products, PrepareMatmul);
  AddKernel(registry, "batched_matmul", PrepareBatchedMatmul);
  RegisterRecurrent(registry);
}

}  // namespace lockstep::cuda
