#include "backends/cuda/kernels/optimizers.h"

#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

// `step(run, coefficients)` returns the kernel body that updates the weights.
template <typename Settings, typename Step>
KernelOrError UpdateKernel(const KernelSetup& setup, Settings settings, Step step) {
  using Coefficients = decltype(settings.At({}));
  const int64_t count = setup.inputs[0].elements();
  Scratch scratch;
  const auto coefficients = scratch.Add<Coefficients>(1);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    CHECK_EQ(run.inputs[0], run.outputs[0]) << "an optimizer runs in place";
    run.Each(1, FindCoefficients<Settings, Coefficients>{settings, run.in<StepScalars>(2),
                                                         run.at(coefficients)});
    run.Each(count, step(run, run.at(coefficients)));
  });
}

}  // namespace

void RegisterOptimizers(Registry& registry) {
  AddKernel(registry, "sgd", [](const KernelSetup& setup) {
    return UpdateKernel(setup, SgdSettings(setup.attrs),
                        [](KernelRun& run, const SgdCoefficients* c) {
                          return SgdStep{c, run.in(1), run.out(0), run.out_if_any(1)};
                        });
  });
  using enum AdamSettings::Decay;
  for (const auto decay : {kCoupled, kDecoupled}) {
    AddKernel(registry, decay == kCoupled ? "adam" : "adamw", [decay](const KernelSetup& setup) {
      return UpdateKernel(
          setup, AdamSettings(setup.attrs, decay), [](KernelRun& run, const AdamCoefficients* c) {
            return AdamStep{c, run.in(1), run.out(0), run.out(1), run.out(2), run.out_if_any(3)};
          });
    });
  }
}

}  // namespace lockstep::cuda
