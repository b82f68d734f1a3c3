#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"

namespace lockstep::cpu {
namespace {

KernelOrError PrepareAdd(const KernelSetup& setup) {
  const int64_t count = NumElements(SampleOf(setup.inputs[0].shape));
  return ParallelKernel(setup, {setup.inputs[0].shape[0], count},
                        [=](const KernelArgs& args, Range samples) {
                          for (int64_t i = samples.begin; i < samples.end; ++i) {
                            std::transform(args.in(1), args.in(1) + count, args.in(0) + i * count,
                                           args.out(0) + i * count, std::plus<>());
                          }
                        });
}

KernelOrError PrepareTableGradient(const KernelSetup& setup) {
  const Shape shape = setup.inputs[0].shape;
  const int64_t width = shape[2];
  return ParallelKernel(
      setup, {setup.outputs[0].shape[0], width}, [=](const KernelArgs& args, Range rows) {
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          float* sums = args.out(0) + row * width;
          std::fill_n(sums, width, 0.0F);
          for (int64_t i = 0; row < shape[1] && i < shape[0]; ++i) {
            std::transform(sums, sums + width, args.in(0) + (i * shape[1] + row) * width, sums,
                           std::plus<>());
          }
        }
      });
}

// Rotates the feature pairs of one head. `x` and `y` may be the same memory.
void Turn(const float* x, const float* cosines, const float* sines, int64_t pairs, float* y) {
#pragma omp simd
  for (int64_t i = 0; i < pairs; ++i) {
    const float first = x[i];
    const float second = x[pairs + i];
    y[i] = first * cosines[i] - second * sines[i];
    y[pairs + i] = second * cosines[i] + first * sines[i];
  }
}

KernelOrError PrepareRope(const KernelSetup& setup) {
  const int64_t length = setup.inputs[0].shape[1];
  const int64_t width = setup.inputs[0].shape[2];
  const int64_t pairs = setup.attrs.GetInt("head_dim") / 2;
  const auto theta = static_cast<float>(setup.attrs.GetFloat("theta"));
  const float sign = setup.attrs.GetBool("inverse") ? -1 : 1;
  std::vector<float> table(length * 2 * pairs);  // Each position's cosines, then its sines.
  for (int64_t i = 0; i < pairs; ++i) {
    const float frequency =
        sign / std::pow(theta, static_cast<float>(i) / static_cast<float>(pairs));
    for (int64_t position = 0; position < length; ++position) {
      const float angle = static_cast<float>(position) * frequency;
      table[position * 2 * pairs + i] = std::cos(angle);
      table[position * 2 * pairs + pairs + i] = std::sin(angle);
    }
  }
  return ParallelKernel(
      setup, {setup.inputs[0].shape[0] * length, width},
      [=, table = std::move(table)](const KernelArgs& args, Range rows) {
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          const float* cosines = table.data() + row % length * 2 * pairs;
          for (int64_t at = row * width; at < (row + 1) * width; at += 2 * pairs) {
            Turn(args.in(0) + at, cosines, cosines + pairs, pairs, args.out(0) + at);
          }
        }
      });
}

}  // namespace

void RegisterPositions(Registry& registry) {
  AddKernel(registry, "add_positions", PrepareAdd);
  AddKernel(registry, "add_positions_grad", PrepareTableGradient);
  AddKernel(registry, "rope", PrepareRope);
}

}  // namespace lockstep::cpu
