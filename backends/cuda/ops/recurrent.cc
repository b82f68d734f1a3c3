#include "backends/cuda/ops/recurrent.h"

#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/ops/kernel.h"
#include "ops/recurrent.h"

namespace lockstep::cuda {
namespace {

KernelOrError PrepareCellStep(const KernelSetup& setup, const CellStep* step) {
  return MakeKernel(
      setup, {}, [=](KernelRun& run) { run.Each(step->samples * step->units, StepUnits{*step}); });
}

}  // namespace

void RegisterRecurrent(Registry& registry) {
  AddRecurrentKernels(registry, kDeviceKind, PrepareCellStep);
}

}  // namespace lockstep::cuda
