#include "backends/cuda/kernels/positions.h"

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

KernelOrError PrepareRope(const KernelSetup& setup) {
  const int64_t length = setup.inputs[0].shape[1];
  const int64_t pairs = setup.attrs.GetInt("head_dim") / 2;
  const int64_t heads = setup.inputs[0].shape[2] / (2 * pairs);
  const auto theta = static_cast<float>(setup.attrs.GetFloat("theta"));
  const float sign = setup.attrs.GetBool("inverse") ? -1 : 1;
  Scratch scratch;
  const auto rotations = scratch.Add<Rotation>(length * pairs);
  return MakeKernel(setup, scratch, [=, count = setup.inputs[0].elements() / 2](KernelRun& run) {
    run.Each(length * pairs, FindRotations{run.at(rotations), pairs, theta, sign});
    run.Packs(count, pairs,
              Rotate{run.floats_in(0), run.at(rotations), run.floats_out(0), length, heads, pairs});
  });
}

}  // namespace

void RegisterPositions(Registry& registry) {
  AddKernel(registry, "add_positions", PrepareAdd);
  AddKernel(registry, "add_positions_grad", PrepareTableGradient);
  AddKernel(registry, "rope", PrepareRope);
}

}  // namespace lockstep::cuda
