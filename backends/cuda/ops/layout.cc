#include "backends/cuda/kernels/layout.h"

#include <numeric>

#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

KernelOrError PrepareTranspose(const KernelSetup& setup) {
  return MakeKernel(setup, {}, [shape = setup.inputs[0].shape](KernelRun& run) {
    run.Each(NumElements(shape),
             Transpose{run.floats_in(0), run.floats_out(0), shape[1], shape[2]});
  });
}

KernelOrError PrepareConcat(const KernelSetup& setup) {
  return MakeKernel(
      setup, {}, [inputs = setup.inputs, total = setup.outputs[0].shape[1]](KernelRun& run) {
        int64_t begin = 0;
        for (size_t i = 0; i < inputs.size(); ++i) {
          const int64_t width = inputs[i].shape[1];
          run.Packs(inputs[i].elements(), std::gcd(std::gcd(begin, width), total),
                    CopyColumns{run.floats_in(i), run.floats_out(0) + begin, width, width, total});
          begin += width;
        }
      });
}

KernelOrError PrepareSlice(const KernelSetup& setup) {
  const int64_t begin = setup.attrs.GetInt("begin");
  const int64_t total = setup.inputs[0].shape[1];
  const Shape shape = setup.outputs[0].shape;
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    run.Packs(NumElements(shape), std::gcd(std::gcd(begin, shape[1]), total),
              CopyColumns{run.floats_in(0) + begin, run.floats_out(0), shape[1], total, shape[1]});
  });
}

}  // namespace

void RegisterLayout(Registry& registry) {
  AddKernel(registry, "transpose", PrepareTranspose);
  AddKernel(registry, "concat_columns", PrepareConcat);
  AddKernel(registry, "slice_columns", PrepareSlice);
}

}  // namespace lockstep::cuda
