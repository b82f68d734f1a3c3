#include <algorithm>
#include <cmath>

#include "backends/cpu/elementwise.h"
#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/positions.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// Rotates the feature pairs of all heads of one position. `x` and `y` may be the same memory.
HWY_FLATTEN void Turn(ConstFloatPtr x, const float* cosines, float sign, int64_t pairs,
                      int64_t width, FloatPtr y) {
  ForEachVector({0, pairs}, [&](auto lanes) HWY_ATTR {
    const Real cosine = lanes.Load(cosines);
    const Real sine = lanes.Load(cosines + pairs) * Splat(sign);
    for (int64_t head = 0; head < width; head += 2 * pairs) {
      const Real first = lanes.Load(x + head);
      const Real second = lanes.Load(x + head + pairs);
      lanes.Store(hn::NegMulAdd(second, sine, first * cosine), y + head);
      lanes.Store(hn::MulAdd(first, sine, second * cosine), y + head + pairs);
    }
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(Turn);

KernelOrError PrepareAdd(const KernelSetup& setup) {
  const int64_t count = NumElements(SampleOf(setup.inputs[0].shape));
  return ParallelKernel(setup, {setup.inputs[0].shape[0], count},
                        [=](const KernelArgs& args, Range samples) {
                          const ConstFloatPtr x = args.floats_in(0);
                          const float* table = args.in(1);
                          const FloatPtr y = args.floats_out(0);
                          for (int64_t i = samples.begin; i < samples.end; ++i)
                            AddFloats(x + i * count, table, y + i * count, count);
                        });
}

KernelOrError PrepareTableGradient(const KernelSetup& setup) {
  const Shape shape = setup.inputs[0].shape;
  const int64_t width = shape[2];
  return ParallelKernel(
      setup, {setup.outputs[0].shape[0], width}, [=](const KernelArgs& args, Range rows) {
        const ConstFloatPtr dy = args.floats_in(0);
        float* const sums = args.out(0) + rows.begin * width;
        std::fill_n(sums, rows.size() * width, 0.0F);
        const int64_t used = std::min(rows.end, shape[1]) - rows.begin;
        for (int64_t i = 0; used > 0 && i < shape[0]; ++i)
          AddFloats(sums, dy + (i * shape[1] + rows.begin) * width, sums, used * width);
      });
}

KernelOrError PrepareRotations(const KernelSetup& setup) {
  const Floats& given = setup.attrs.GetFloats("frequencies");
  const std::vector<float> frequencies(given.begin(), given.end());
  const int64_t pairs = std::ssize(frequencies);
  const int64_t count = setup.outputs[0].elements() / (2 * pairs);
  return ParallelKernel(setup, {count, 32 * pairs}, [=](const KernelArgs& args, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t position = args.inputs.empty() ? row : args.in<int32_t>(0)[row];
      float* const cosines = args.out(0) + row * 2 * pairs;
      for (int64_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(position) * frequencies[i];
        cosines[i] = std::cos(angle);
        cosines[pairs + i] = std::sin(angle);
      }
    }
  });
}

KernelOrError PrepareRope(const KernelSetup& setup) {
  const int64_t width = setup.inputs[0].shape[2];
  const int64_t pairs = setup.inputs[1].shape[2] / 2;
  const int64_t period = setup.inputs[1].elements() / (2 * pairs);
  const float sign = setup.attrs.GetBool("inverse") ? -1 : 1;
  return ParallelKernel(
      setup, {setup.inputs[0].elements() / width, width}, [=](const KernelArgs& args, Range rows) {
        const ConstFloatPtr x = args.floats_in(0);
        const FloatPtr y = args.floats_out(0);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          HWY_DYNAMIC_DISPATCH(Turn)(x + row * width, args.in(1) + row % period * 2 * pairs, sign,
                                     pairs, width, y + row * width);
        }
      });
}

}  // namespace

void RegisterPositions(Registry& registry) {
  AddKernel(registry, "add_positions", PrepareAdd, KernelTypes::kMixed);
  AddKernel(registry, "add_positions_grad", PrepareTableGradient, KernelTypes::kMixed);
  AddKernel(registry, "rotations", PrepareRotations);
  AddKernel(registry, "rope", PrepareRope, KernelTypes::kMixed);
}

}  // namespace lockstep::cpu
#endif
