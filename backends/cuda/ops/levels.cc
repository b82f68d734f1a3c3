#include "backends/cuda/kernels/levels.h"

#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

template <int kWidth>
KernelOrError PrepareLookUpLevels(const KernelSetup& setup) {
  return MakeKernel(setup, {}, [shape = setup.inputs[0].shape](KernelRun& run) {
    run.Each(NumElements(shape) / kWidth,
             LookUpLevels<kWidth>{run.in<uint8_t>(0), run.in(1), run.out(0), shape[1],
                                  shape[2] / kWidth});
  });
}

}  // namespace

void RegisterLevels(Registry& registry) {
  AddKernel(registry, "look_up_levels", [](const KernelSetup& setup) {
    return setup.inputs[0].shape[2] % 4 == 0 ? PrepareLookUpLevels<4>(setup)
                                             : PrepareLookUpLevels<1>(setup);
  });
}

}  // namespace lockstep::cuda
