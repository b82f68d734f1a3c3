#include "backends/cuda/kernels/windows.h"
#include "backends/cuda/ops/kernel.h"
#include "ops/window.h"

namespace lockstep::cuda {
namespace {

absl::StatusOr<Window> WindowOf(const KernelSetup& setup) {
  const Attrs& attrs = setup.attrs;
  return MakeWindow(attrs.Has("input_shape") ? attrs.GetInts("input_shape") : setup.inputs[0].shape,
                    attrs);
}

KernelOrError PrepareMax(const KernelSetup& setup) {
  LS_TRY_ASSIGN(const Window w, WindowOf(setup));
  const bool is_forward = setup.inputs.size() == 1;
  return MakeKernel(setup, {}, [=, count = setup.outputs[0].elements()](KernelRun& run) {
    if (is_forward)
      return run.Packs(count, w.channels,
                       MaxPool{w, run.floats_in(0), run.floats_out(0), run.out<int32_t>(1)});
    run.Packs(count, w.channels,
              MaxPoolGradient{w, run.floats_in(0), run.in<int32_t>(1), run.floats_out(0)});
  });
}

KernelOrError PrepareAverage(const KernelSetup& setup) {
  LS_TRY_ASSIGN(const Window w, WindowOf(setup));
  const bool is_forward = !setup.attrs.Has("input_shape");
  const bool counts_padding = setup.attrs.GetBool("count_include_pad");
  return MakeKernel(setup, {}, [=, count = setup.outputs[0].elements()](KernelRun& run) {
    if (is_forward)
      return run.Packs(count, w.channels,
                       AveragePool{w, counts_padding, run.floats_in(0), run.floats_out(0)});
    run.Packs(count, w.channels,
              AveragePoolGradient{w, counts_padding, run.floats_in(0), run.floats_out(0)});
  });
}

}  // namespace

void RegisterPooling(Registry& registry) {
  AddKernel(registry, "max_pool2d", PrepareMax);
  AddKernel(registry, "max_pool2d_grad", PrepareMax);
  AddKernel(registry, "avg_pool2d", PrepareAverage);
  AddKernel(registry, "avg_pool2d_grad", PrepareAverage);
}

}  // namespace lockstep::cuda
