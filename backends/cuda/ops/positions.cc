#include "backends/cuda/kernels/positions.h"

#include <algorithm>
#include <numeric>

#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

KernelOrError PrepareAdd(const KernelSetup& setup) {
  const int64_t count = setup.inputs[0].elements();
  const int64_t sample_elements = count / setup.inputs[0].shape[0];
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    run.Packs(count, sample_elements,
              AddPositions{run.floats_in(0), run.in(1), run.floats_out(0), sample_elements});
  });
}

KernelOrError PrepareTableGradient(const KernelSetup& setup) {
  const int64_t elements = setup.inputs[0].elements();
  const int64_t sample_elements = elements / setup.inputs[0].shape[0];
  return MakeKernel(setup, {}, [=, count = setup.outputs[0].elements()](KernelRun& run) {
    run.Packs(count, std::gcd(count, sample_elements),
              SumPositions{run.floats_in(0), run.out(0), elements, sample_elements});
  });
}

KernelOrError PrepareRotations(const KernelSetup& setup) {
  const Floats frequencies = setup.attrs.GetFloats("frequencies");
  const int64_t pairs = std::ssize(frequencies);
  const int64_t rows = setup.outputs[0].elements() / (2 * pairs);
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    for (int64_t first = 0; first < pairs; first += FindRotations::kMostFrequencies) {
      FindRotations find = {run.inputs.empty() ? nullptr : run.in<int32_t>(0), run.out(0) + first,
                            pairs, std::min(pairs - first, FindRotations::kMostFrequencies)};
      std::copy_n(frequencies.begin() + first, find.count, find.frequencies.begin());
      run.Each(rows * find.count, find);
    }
  });
}

KernelOrError PrepareRope(const KernelSetup& setup) {
  const int64_t pairs = setup.inputs[1].shape[2] / 2;
  const int64_t period = setup.inputs[1].elements() / (2 * pairs);
  const int64_t heads = setup.inputs[0].shape[2] / (2 * pairs);
  const float sign = setup.attrs.GetBool("inverse") ? -1 : 1;
  return MakeKernel(setup, {}, [=, count = setup.inputs[0].elements() / 2](KernelRun& run) {
    run.Packs(count, pairs,
              Rotate{run.floats_in(0), run.in(1), run.floats_out(0), period, heads, pairs, sign});
  });
}

}  // namespace

void RegisterPositions(Registry& registry) {
  AddKernel(registry, "add_positions", PrepareAdd);
  AddKernel(registry, "add_positions_grad", PrepareTableGradient);
  AddKernel(registry, "rotations", PrepareRotations);
  AddKernel(registry, "rope", PrepareRope);
}

}  // namespace lockstep::cuda
