#include "backends/cuda/kernels/levels.h"

#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

KernelOrError PrepareLookUpLevels(const KernelSetup& setup) {
  return MakeKernel(setup, {}, [shape = setup.inputs[0].shape](KernelRun& run) {
    run.Packs(NumElements(shape), shape[2],
              LookUpLevels{run.in<uint8_t>(0), run.in(1), run.out(0), shape[1], shape[2]});
  });
}

}  // namespace

void RegisterLevels(Registry& registry) {
  AddKernel(registry, "look_up_levels", PrepareLookUpLevels);
}

}  // namespace lockstep::cuda
