// A *tile* of y is summed in registers, and bf16 weights are widened there. The weights come from
// memory for the first rows of x, and from the level 1 cache for the others.

#include "backends/cpu/streamed_product.h"

#include <algorithm>
#include <array>

#include "ops/cached_attention.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/streamed_product.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileRows = kLanes >= 16 ? 4 : 2;  // AVX-512 has 32 registers, the others 16.
constexpr int kTileWidth = 4;                    // In columns, or else in vectors of columns.
constexpr int64_t kLineBytes = 64;
constexpr int64_t kAheadBytes = 2048;
// So much of x stays in the level 2 cache while the weights pass.
constexpr int64_t kBlockFloats = 64 << 10;
// Weights of [depth, columns] are read in slabs of so many rows.
constexpr int64_t kSlabDepth = 16;

// Each element is a dot product of two rows. The tile's weights are one run of memory, and it
// prefetches a run as long from `ahead` on.
template <int kRows, int kColumns, typename Weight>
HWY_INLINE void AddDotProducts(const StreamedProduct& p, const Weight* w, int64_t row,
                               int64_t column, const char* ahead) {
  const int64_t depth = p.depth;
  const float* const x = p.x + row * depth;
  w += column * depth;
  Reals<kRows * kColumns> sums;
  Unroll<kRows * kColumns>([&](int i) HWY_ATTR { sums[i] = Splat(0); });
  ForEachVector({0, depth}, [&](auto lanes) HWY_ATTR {
    constexpr int64_t kStepBytes = kColumns * kLanes * sizeof(Weight);
    Unroll<DivideRoundingUp(kStepBytes, kLineBytes)>(
        [&](int i) { __builtin_prefetch(ahead + i * kLineBytes); });
    ahead += kStepBytes;
    Reals<kColumns> weights;
    Unroll<kColumns>([&](int c) HWY_ATTR { weights[c] = lanes.Load(w + c * depth); });
    Unroll<kRows>([&](int r) HWY_ATTR {
      const Real factors = lanes.Load(x + r * depth);
      Unroll<kColumns>([&](int c) HWY_ATTR {
        sums[r * kColumns + c] = hn::MulAdd(factors, weights[c], sums[r * kColumns + c]);
      });
    });
  });
  float* const y = p.y + row * p.columns + column;
  Unroll<kRows * kColumns>([&](int i) HWY_ATTR {
    y[i / kColumns * p.columns + i % kColumns] += hn::ReduceSum(kReals, sums[i]);
  });
}

// Adds the terms of one slab to `kVectors` vectors of columns, of which the first is `lanes`. It
// prefetches the same columns of the next slab.
template <int kRows, int kVectors, typename Weight, typename FirstLanes>
HWY_INLINE void AddScaledRows(const StreamedProduct& p, const Weight* w, int64_t row, Range slab,
                              FirstLanes lanes) {
  const int64_t columns = p.columns;
  Reals<kRows * kVectors> sums;
  Unroll<kRows * kVectors>([&](int i) HWY_ATTR { sums[i] = Splat(0); });
  for (int64_t k = slab.begin; k < slab.end; ++k) {
    const auto* ahead = reinterpret_cast<const char*>(w + (k + kSlabDepth) * columns + lanes.at);
    Unroll<DivideRoundingUp(kVectors * kLanes * sizeof(Weight), kLineBytes)>(
        [&](int i) { __builtin_prefetch(ahead + i * kLineBytes); });
    Reals<kVectors> weights;
    Unroll<kVectors>([&](int v)
                         HWY_ATTR { weights[v] = lanes.Load(w + k * columns + v * kLanes); });
    Unroll<kRows>([&](int r) HWY_ATTR {
      const Real factor = Splat(p.x[(row + r) * p.depth + k]);
      Unroll<kVectors>([&](int v) HWY_ATTR {
        sums[r * kVectors + v] = hn::MulAdd(factor, weights[v], sums[r * kVectors + v]);
      });
    });
  }
  Unroll<kRows * kVectors>([&](int i) HWY_ATTR {
    float* const y = p.y + (row + i / kVectors) * columns + i % kVectors * kLanes;
    lanes.Store(lanes.Load(y) + sums[i], y);
  });
}

// Calls body(size, first) for pieces that cover `range`. A size is a constant, kSize or else 1.
template <int kSize, typename Body>
HWY_INLINE void ForEachTile(Range range, const Body& body) {
  int64_t first = range.begin;
  for (; first + kSize <= range.end; first += kSize)
    body(std::integral_constant<int, kSize>(), first);
  for (; first < range.end; ++first) body(std::integral_constant<int, 1>(), first);
}

template <typename Weight>
HWY_NOINLINE HWY_FLATTEN void AddTransposed(const StreamedProduct p, const Weight* w, Range rows,
                                            Range columns) {
  ForEachTile<kTileWidth>(columns, [&](auto width, int64_t column) HWY_ATTR {
    const char* ahead = reinterpret_cast<const char*>(w + (column + width) * p.depth) + kAheadBytes;
    ForEachTile<kTileRows>(rows, [&](auto height, int64_t row) HWY_ATTR {
      AddDotProducts<height, width>(p, w, row, column, ahead);
    });
  });
}

template <typename Weight>
HWY_NOINLINE HWY_FLATTEN void AddUntransposed(const StreamedProduct p, const Weight* w, Range rows,
                                              Range columns) {
  for (int64_t top = 0; top < p.depth; top += kSlabDepth) {
    const Range slab = {top, std::min(top + kSlabDepth, p.depth)};
    const auto add = [&](auto vectors, auto lanes) HWY_ATTR {
      ForEachTile<kTileRows>(rows, [&](auto height, int64_t row) HWY_ATTR {
        AddScaledRows<height, vectors>(p, w, row, slab, lanes);
      });
    };
    int64_t at = columns.begin;
    for (; at + kTileWidth * kLanes <= columns.end; at += kTileWidth * kLanes)
      add(std::integral_constant<int, kTileWidth>(), Lanes<true>{at, kLanes});
    for (; at < columns.end; at += kLanes)
      add(std::integral_constant<int, 1>(), Lanes<false>{at, std::min(kLanes, columns.end - at)});
  }
}

void AddProduct(const StreamedProduct& p, ConstFloatPtr weights, Range columns) {
  const int64_t floats_in_row = p.is_transposed ? p.depth : columns.size();
  const int64_t block = std::max<int64_t>(kBlockFloats / floats_in_row / kTileRows, 4) * kTileRows;
  for (int64_t first = 0; first < p.rows; first += block) {
    const Range rows = {first, std::min(first + block, p.rows)};
    const auto add = [&](const auto* w) {
      p.is_transposed ? AddTransposed(p, w, rows, columns) : AddUntransposed(p, w, rows, columns);
    };
    weights.is_bf16() ? add(weights.bf16()) : add(weights.f32());
  }
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(AddProduct);

// With more rows, packing float32 weights pays.
constexpr int64_t kMostRowsOfFloat32 = 16;
// Threads take whole cache lines of the result.
constexpr int64_t kColumnsInItem = 16;

}  // namespace

bool IsStreamed(const KernelSetup& setup) {
  return setup.inputs[1].dtype == DType::kBF16 ||
         (setup.attrs.Has(kStreamsWeights) && setup.outputs[0].shape[0] <= kMostRowsOfFloat32);
}

KernelOrError PrepareStreamedMatmul(const KernelSetup& setup, bool has_bias, ElementwiseLoop then) {
  CHECK(!setup.attrs.GetBool("transpose_a"));
  const Shape& shape = setup.outputs[0].shape;
  const StreamedProduct sizes = {shape[0], shape[1], setup.inputs[0].shape[1],
                                 setup.attrs.GetBool("transpose_b")};
  const auto multiply = [=](const KernelArgs& args, Range items) {
    StreamedProduct p = sizes;
    p.x = args.in(0);
    p.y = args.out(0);
    const Range own = {items.begin * kColumnsInItem,
                       std::min(items.end * kColumnsInItem, p.columns)};
    const float* second = then.operands > 1 ? args.in(args.inputs.size() - 1) : p.y;
    // Only an addition is ever stored over its second operand.
    const bool adds = then.operands > 1 && second == p.y;
    for (int64_t at = own.begin; at < p.rows * p.columns; at += p.columns) {
      if (!adds) std::fill_n(p.y + at, own.size(), 0.0F);
      if (has_bias) AddFloats(p.y + at, args.in(2) + own.begin, p.y + at, own.size());
    }
    HWY_DYNAMIC_DISPATCH(AddProduct)(p, args.floats_in(1), own);
    if (then.run == nullptr || adds) return;
    for (int64_t at = own.begin; at < p.rows * p.columns; at += p.columns)
      then.run(p.y + at, second + at, p.y + at, own.size());
  };
  // Four multiply-adds count as one element of a plain loop.
  return ParallelKernel(setup,
                        {DivideRoundingUp(sizes.columns, kColumnsInItem),
                         sizes.rows * sizes.depth * kColumnsInItem / 4},
                        multiply);
}

}  // namespace lockstep::cpu
#endif
