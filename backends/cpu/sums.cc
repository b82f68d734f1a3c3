#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/plain/projection.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/sums.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
HWY_FLATTEN void SumRowsOf(const T* matrix, int64_t rows, int64_t columns, float* sums) {
  std::fill_n(sums, columns, 0.0F);
  // Adding several rows at once still reads memory nearly in order, and updates the sums less
  // often.
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const int64_t end = std::min(first + kRowsAtOnce, rows);
    ForEachVector({0, columns}, [&](auto lanes) HWY_ATTR {
      Real sum = Splat(0);
      for (int64_t row = first; row < end; ++row) {
        __builtin_prefetch(matrix + (row + kRowsAtOnce) * columns + lanes.at, /*rw=*/0,
                           /*locality=*/2);
        sum = sum + lanes.Load(matrix + row * columns);
      }
      lanes.Store(lanes.Load(sums) + sum, sums);
    });
  }
}

void SumRows(ConstFloatPtr matrix, int64_t rows, int64_t columns, float* sums) {
  matrix.is_bf16() ? SumRowsOf(matrix.bf16(), rows, columns, sums)
                   : SumRowsOf(matrix.f32(), rows, columns, sums);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(SumRows);

constexpr int64_t kRowsPerBlock = 256;

KernelOrError PrepareSumRows(const KernelSetup& setup) {
  const int64_t rows = setup.inputs[0].shape[0];
  const int64_t columns = setup.inputs[0].shape[1];
  const int64_t blocks = DivideRoundingUp(rows, kRowsPerBlock);
  return ParallelKernel(
      setup, {blocks, kRowsPerBlock * columns, blocks * columns * sizeof(float)},
      [=](const KernelArgs& args, Range range) {
        for (int64_t block = range.begin; block < range.end; ++block) {
          const int64_t first = block * kRowsPerBlock;
          HWY_DYNAMIC_DISPATCH(SumRows)(args.floats_in(0) + first * columns,
                                        std::min(kRowsPerBlock, rows - first), columns,
                                        static_cast<float*>(args.scratch) + block * columns);
        }
      },
      [=](const KernelArgs& args) {
        HWY_DYNAMIC_DISPATCH(SumRows)(static_cast<float*>(args.scratch), blocks, columns,
                                      args.out(0));
      });
}

KernelOrError PrepareProject(const KernelSetup& setup) {
  const int64_t pieces = setup.outputs[0].shape[0];
  return ParallelKernel(
      setup, {pieces, setup.inputs[0].elements() / pieces},
      [bounds = setup.attrs.GetInts("bounds"), signs = setup.attrs.GetBool("signs"),
       squares = setup.attrs.GetBool("squares"),
       is_wide = setup.inputs[0].dtype == DType::kF64](const KernelArgs& args, Range range) {
        for (int64_t piece = range.begin; piece < range.end; ++piece) {
          const int64_t first = bounds[2 * piece];
          const int64_t count = bounds[2 * piece + 1] - first;
          args.out<Projection>(0)[piece] =
              is_wide ? Project(args.in<double>(0) + first, count, signs, squares)
                      : Project(args.in(0) + first, count, signs, squares);
        }
      });
}

}  // namespace

void RegisterSums(Registry& registry) {
  AddKernel(registry, "sum_rows", PrepareSumRows, KernelTypes::kMixed);
  AddKernel(registry, "project", PrepareProject);
}

}  // namespace lockstep::cpu
#endif
