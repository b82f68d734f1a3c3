#include "backends/cpu/recurrent.h"

#include "backends/cpu/kernels.h"
#include "ops/recurrent.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/recurrent.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

#include "ops/recurrent_math.inc"

HWY_FLATTEN void StepSamples(const CellStep step, Range samples) {
  for (int64_t sample = samples.begin; sample < samples.end; ++sample)
    ForEachVector({0, step.units}, [&](auto lanes) HWY_ATTR { StepCell(step, sample, lanes); });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(StepSamples);

KernelOrError PrepareCellStep(const KernelSetup& setup, const CellStep* step) {
  return ParallelKernel(
      setup, {step->samples, step->units * GatesOf(step->cell)},
      [=](const KernelArgs&, Range samples) { HWY_DYNAMIC_DISPATCH(StepSamples)(*step, samples); });
}

}  // namespace

void RegisterRecurrent(Registry& registry) {
  AddRecurrentKernels(registry, kDeviceKind, PrepareCellStep);
}

}  // namespace lockstep::cpu
#endif
