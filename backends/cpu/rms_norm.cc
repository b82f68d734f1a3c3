#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/rms_norm.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// `weight` may be null.
template <typename Lanes>
HWY_INLINE Real Weighted(Lanes lanes, const float* values, const float* weight) {
  return weight != nullptr ? lanes.Load(values) * lanes.Load(weight) : lanes.Load(values);
}

void NormalizeRows(const KernelArgs& args, Range rows, int64_t width, float eps) {
  const float* weight = args.inputs.size() > 1 ? args.in(1) : nullptr;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* x = args.in(0) + row * width;
    float* y = args.out(0) + row * width;
    Real squares = Splat(0);
    ForEachVector({0, width}, [&](auto lanes) HWY_ATTR {
      squares = hn::MulAdd(lanes.Load(x), lanes.Load(x), squares);
    });
    const float factor =
        1 / std::sqrt(hn::ReduceSum(kReals, squares) / static_cast<float>(width) + eps);
    args.out(1)[row] = factor;
    ForEachVector({0, width}, [&](auto lanes) HWY_ATTR {
      lanes.Store(Weighted(lanes, x, weight) * Splat(factor), y);
    });
  }
}

void InputGradient(const KernelArgs& args, Range rows, int64_t width) {
  const float* weight = args.inputs.size() > 3 ? args.in(3) : nullptr;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* dy = args.in(0) + row * width;
    const float* x = args.in(1) + row * width;
    float* dx = args.out(0) + row * width;
    const Real factor = Splat(args.in(2)[row]);
    Real products = Splat(0);
    ForEachVector({0, width}, [&](auto lanes) HWY_ATTR {
      products = hn::MulAdd(Weighted(lanes, dy, weight), lanes.Load(x) * factor, products);
    });
    const Real slope = Splat(hn::ReduceSum(kReals, products) / static_cast<float>(width));
    ForEachVector({0, width}, [&](auto lanes) HWY_ATTR {
      lanes.Store((Weighted(lanes, dy, weight) - lanes.Load(x) * factor * slope) * factor, dx);
    });
  }
}

// Sums in blocks of rows, which has less rounding error than one long sum.
void WeightGradient(const KernelArgs& args, Range columns, int64_t rows, int64_t width) {
  constexpr int64_t kBlockRows = 32;
  float* sums = args.out(0);
  std::fill(sums + columns.begin, sums + columns.end, 0.0F);
  for (int64_t first = 0; first < rows; first += kBlockRows) {
    ForEachVector(columns, [&](auto lanes) HWY_ATTR {
      Real sum = Splat(0);
      for (int64_t row = first; row < std::min(rows, first + kBlockRows); ++row) {
        const Real normalized = lanes.Load(args.in(1) + row * width) * Splat(args.in(2)[row]);
        sum = hn::MulAdd(lanes.Load(args.in(0) + row * width), normalized, sum);
      }
      lanes.Store(lanes.Load(sums) + sum, sums);
    });
  }
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(NormalizeRows);
HWY_EXPORT(InputGradient);
HWY_EXPORT(WeightGradient);

KernelOrError PrepareForward(const KernelSetup& setup) {
  const int64_t width = setup.inputs[0].shape[1];
  const auto eps = static_cast<float>(setup.attrs.GetFloat("eps"));
  return ParallelKernel(setup, {setup.inputs[0].shape[0], width},
                        [=](const KernelArgs& args, Range rows) {
                          HWY_DYNAMIC_DISPATCH(NormalizeRows)(args, rows, width, eps);
                        });
}

KernelOrError PrepareInputGradient(const KernelSetup& setup) {
  const int64_t width = setup.inputs[0].shape[1];
  return ParallelKernel(setup, {setup.inputs[0].shape[0], width},
                        [=](const KernelArgs& args, Range rows) {
                          HWY_DYNAMIC_DISPATCH(InputGradient)(args, rows, width);
                        });
}

KernelOrError PrepareWeightGradient(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[0].shape[0];
  const int64_t width = setup.inputs[0].shape[1];
  return ParallelKernel(setup, {width, rows}, [=](const KernelArgs& args, Range columns) {
    HWY_DYNAMIC_DISPATCH(WeightGradient)(args, columns, rows, width);
  });
}

}  // namespace

void RegisterRmsNorm(Registry& registry) {
  AddKernel(registry, "rms_norm", PrepareForward);
  AddKernel(registry, "rms_norm_grad", PrepareInputGradient);
  AddKernel(registry, "rms_norm_grad_weight", PrepareWeightGradient);
}

}  // namespace lockstep::cpu
#endif
