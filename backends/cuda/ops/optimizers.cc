#include "backends/cuda/kernels/optimizers.h"

#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

// Gives null if the optimizer keeps fewer kinds of state.
float* StateIfAny(const KernelRun& run, size_t kind) {
  return 3 + kind < run.inputs.size() ? run.out(1 + kind) : nullptr;
}

// `step(run, coefficients)` returns the kernel body that updates the weights.
template <typename Settings, typename Step>
KernelOrError UpdateKernel(const KernelSetup& setup, Settings settings, Step step) {
  using Coefficients = decltype(settings.At({}));
  const int64_t count = setup.inputs[0].elements();
  const int64_t part_count = DivideRoundingUp(count, kUpdatesPerPart);
  const bool reports = setup.attrs.Has("first");
  const int64_t first_word = reports ? setup.attrs.GetInt("first") : 0;
  Scratch scratch;
  const auto parts = scratch.Add<UpdateChecksums>(part_count);
  const auto coefficients = scratch.Add<Coefficients>(1);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    CHECK_EQ(run.inputs[0], run.outputs[0]) << "an optimizer runs in place";
    run.Each(1, FindCoefficients<Settings, Coefficients>{settings, run.in<StepScalars>(2),
                                                         run.at(coefficients)});
    auto body = step(run, run.at(coefficients));
    run.PackTeams(part_count, count,
                  UpdateParts<decltype(body)>{body, count, first_word, run.at(parts)});
    if (!reports) return;
    run.Teams(1, part_count,
              SumParts<UpdateChecksums>{run.at(parts), part_count,
                                        run.out<UpdateChecksums>(run.outputs.size() - 1)});
  });
}

}  // namespace

void RegisterOptimizers(Registry& registry) {
  for (const std::string suffix : {"", kWithChecksums}) {
    AddKernel(registry, "sgd" + suffix, [](const KernelSetup& setup) {
      return UpdateKernel(setup, SgdSettings(setup.attrs),
                          [](KernelRun& run, const SgdCoefficients* c) {
                            return SgdStep{c, run.in(1), run.out(0), StateIfAny(run, 0)};
                          });
    });
    using enum AdamSettings::Decay;
    for (const auto decay : {kCoupled, kDecoupled}) {
      AddKernel(registry, (decay == kCoupled ? "adam" : "adamw") + suffix,
                [decay](const KernelSetup& setup) {
                  return UpdateKernel(setup, AdamSettings(setup.attrs, decay),
                                      [](KernelRun& run, const AdamCoefficients* c) {
                                        return AdamStep{c,          run.in(1),  run.out(0),
                                                        run.out(1), run.out(2), StateIfAny(run, 2)};
                                      });
                });
    }
  }
}

}  // namespace lockstep::cuda
