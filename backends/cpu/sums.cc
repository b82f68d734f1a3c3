#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/sums.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

void SumRows(const float* matrix, int64_t rows, int64_t columns, float* sums) {
  std::fill_n(sums, columns, 0.0F);
  constexpr int64_t kRowsAtOnce = 8;  // Reads memory nearly in order, and seldom touches the sums.
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const int64_t end = std::min(first + kRowsAtOnce, rows);
    ForEachVector({0, columns}, [&](auto lanes) HWY_ATTR {
      Real sum = Splat(0);
      for (int64_t row = first; row < end; ++row) sum = sum + lanes.Load(matrix + row * columns);
      lanes.Store(lanes.Load(sums) + sum, sums);
    });
  }
}

// In float64, where the square of no float32 overflows or vanishes.
double SumSquares(const float* x, Range range) {
  const hn::ScalableTag<double> doubles;
  auto lower = hn::Zero(doubles);
  auto upper = hn::Zero(doubles);
  ForEachVector(range, [&](auto lanes) HWY_ATTR {
    const Real values = lanes.Load(x);
    const auto low = hn::PromoteLowerTo(doubles, values);
    const auto high = hn::PromoteUpperTo(doubles, values);
    lower = hn::MulAdd(low, low, lower);
    upper = hn::MulAdd(high, high, upper);
  });
  return hn::ReduceSum(doubles, lower + upper);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(SumRows);
HWY_EXPORT(SumSquares);

constexpr int64_t kRowsPerBlock = 256;
constexpr int64_t kSquaresPerBlock = 16384;

KernelOrError PrepareSumRows(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[0].shape[0];
  const int64_t columns = setup.inputs[0].shape[1];
  const int64_t blocks = DivideRoundingUp(rows, kRowsPerBlock);
  return ParallelKernel(
      setup, {blocks, kRowsPerBlock * columns, blocks * columns * sizeof(float)},
      [=](const KernelArgs& args, Range range) {
        for (int64_t block = range.begin; block < range.end; ++block) {
          const int64_t first = block * kRowsPerBlock;
          HWY_DYNAMIC_DISPATCH(SumRows)(args.in(0) + first * columns,
                                        std::min(kRowsPerBlock, rows - first), columns,
                                        static_cast<float*>(args.scratch) + block * columns);
        }
      },
      [=](const KernelArgs& args) {
        HWY_DYNAMIC_DISPATCH(SumRows)(static_cast<float*>(args.scratch), blocks, columns,
                                      args.out(0));
      });
}

KernelOrError PrepareSumSquares(const KernelSetup& setup) {
  const int64_t count = setup.inputs[0].elements();
  const int64_t blocks = DivideRoundingUp(count, kSquaresPerBlock);
  return ParallelKernel(
      setup, {blocks, kSquaresPerBlock, blocks * sizeof(double)},
      [=](const KernelArgs& args, Range range) {
        for (int64_t block = range.begin; block < range.end; ++block) {
          const int64_t first = block * kSquaresPerBlock;
          static_cast<double*>(args.scratch)[block] = HWY_DYNAMIC_DISPATCH(SumSquares)(
              args.in(0), {first, std::min(first + kSquaresPerBlock, count)});
        }
      },
      [=](const KernelArgs& args) {
        const auto* sums = static_cast<double*>(args.scratch);
        *args.out<double>(0) = std::accumulate(sums, sums + blocks, 0.0);
      });
}

}  // namespace

void RegisterSums(Registry& registry) {
  AddKernel(registry, "sum_rows", PrepareSumRows);
  AddKernel(registry, "sum_squares", PrepareSumSquares);
}

}  // namespace lockstep::cpu
#endif
