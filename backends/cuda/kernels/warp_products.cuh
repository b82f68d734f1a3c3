// Matrix products that one warp computes on tensor cores, in bf16, TF32 or float32. Operands lie in
// shared memory in rows that are kPitch elements apart, and results in registers. A pitch that is
// an odd multiple of 16 bytes has no bank conflicts.
//
// One *step* multiplies a left operand [16, kDepth] by a right one [kDepth, 16]. Each of them takes
// four words in every lane. A *format* says how the words are made and multiplied.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_WARP_PRODUCTS_CUH_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_WARP_PRODUCTS_CUH_

#include <array>

#include "backends/cuda/kernels/pack.h"
#include "backends/cuda/kernels/ptx.cuh"

namespace lockstep::cuda {

using Words = std::array<uint32_t, 4>;
using Fragment = std::array<float, 4>;  // A lane's part of a result [16, 8].

// A warp is 8 *quads* of 4 lanes.
__device__ inline int Quad() { return static_cast<int>(threadIdx.x % kWarpSize / 4); }
__device__ inline int LaneInQuad() { return static_cast<int>(threadIdx.x % 4); }

// A lane holds every eighth row of a WarpMatrix, and two of every eight columns. These return the
// index in the matrix of the lane's ith row or column. The lanes of a quad share their rows.
__device__ inline int MatrixRow(int i) { return 8 * i + Quad(); }
__device__ inline int MatrixColumn(int i) { return i / 2 * 8 + i % 2 + 2 * LaneInQuad(); }

// A float32 matrix in a warp's registers, which starts as zeros.
template <int kRows, int kColumns>
struct WarpMatrix {
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kLaneColumns = kColumns / 4;

  __device__ float& at(int row, int column) {
    return fragments[row / 2][column / 2][row % 2 * 2 + column % 2];
  }

  // Calls visit(row, column, value) for this lane's elements, with the lane's own indices.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) {
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) visit(row, column, at(row, column));
    }
  }

  // Returns, for each of this lane's rows, the combination of all the row's columns.
  template <typename Combine>
  __device__ __forceinline__ std::array<float, kLaneRows> ReduceRows(Combine combine) {
    std::array<float, kLaneRows> results;
    ForEach([&](int row, int column, float value) {
      results[row] = column == 0 ? value : combine(results[row], value);
    });
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      float& result = results[row];
      result = combine(result, __shfl_xor_sync(UINT32_MAX, result, 1));
      result = combine(result, __shfl_xor_sync(UINT32_MAX, result, 2));
    }
    return results;
  }

  std::array<std::array<Fragment, kColumns / 8>, kRows / 16> fragments{};
};

struct Bf16Format {
  using Element = BFloat16;
  static constexpr int kDepth = 16;
  static constexpr int kRun = 1;       // AddSteps explains it.
  static constexpr int kUnrolled = 8;  // So many runs of AddDotProducts are unrolled.

  // These prepare loaded words for MultiplyAdd.
  __device__ static Words Left(const Words& words) { return words; }
  __device__ static Words Right(const Words& words) { return words; }

  // Adds a step's 16 columns to two fragments.
  __device__ static void MultiplyAdd(const Words& left, const Words& right, Fragment* sums) {
    ptx::MultiplyBf16(left, right[0], right[1], sums[0]);
    ptx::MultiplyBf16(left, right[2], right[3], sums[1]);
  }

  // These give the operands of AddProduct: kDepth columns of a result, and kDepth rows in memory.
  __device__ static Words FromFragments(const Fragment* f) {
    return {RoundPair(f[0][0], f[0][1]), RoundPair(f[0][2], f[0][3]), RoundPair(f[1][0], f[1][1]),
            RoundPair(f[1][2], f[1][3])};
  }
  template <int kPitch>
  __device__ static Words FromRows(const Element* rows) {
    return ptx::LoadMatrices<true>([=](int i) { return rows + i % 16 * kPitch + i / 16 * 8; });
  }
};

// The layouts of the two formats that store float32. A lane has columns 2 i and 2 i + 1 of a
// result, but must give columns i and i + 4 of a left operand. The order of a sum's terms is free,
// so FromRows permutes the right operand's rows to match, and no values move between lanes.
struct FloatLayout {
  using Element = float;
  static constexpr int kDepth = 8;

  __device__ static Words FromFragments(const Fragment* f) {
    return BitsAs<Words>(Fragment{f[0][0], f[0][2], f[0][1], f[0][3]});
  }
  template <int kPitch>
  __device__ static Words FromRows(const float* rows) {
    const float* own = rows + 2 * LaneInQuad() * kPitch + Quad();
    return BitsAs<Words>(Fragment{own[0], own[kPitch], own[8], own[kPitch + 8]});
  }
};

struct Tf32Format : FloatLayout {
  static constexpr int kRun = 1;
  static constexpr int kUnrolled = 8;

  // Tensor cores truncate, which would shrink every product. This first adds what truncation takes
  // off on average, between 0.36 and 0.72 of TF32's last place. That is nearly as exact as rounding
  // to the nearest, takes one instruction in place of three, and keeps NaN.
  __device__ static Words Left(Words words) {
#pragma unroll
    for (uint32_t& word : words)
      word = BitsAs<uint32_t>(BitsAs<float>(word) * (1 + 0.72F * 0x1p-11F));
    return words;
  }
  __device__ static Words Right(const Words& words) { return Left(words); }

  __device__ static void MultiplyAdd(const Words& left, const Words& right, Fragment* sums) {
    ptx::MultiplyTf32(left, right[0], right[1], sums[0]);
    ptx::MultiplyTf32(left, right[2], right[3], sums[1]);
  }
};

// Splits each number into two TF32 numbers, and takes three of their four products. The fourth is
// about as small as float32's rounding error.
struct Fp32Format : FloatLayout {
  static constexpr int kRun = 2;
  static constexpr int kUnrolled = 2;

  struct Split {
    Words high, low;
  };

  // Rounding one side gives the omitted product a random sign. It may turn NaN into zero, but then
  // the low part is NaN.
  __device__ static Split Left(const Words& words) { return SplitWords(words, 0x1000); }
  __device__ static Split Right(const Words& words) { return SplitWords(words, 0); }

  __device__ static void MultiplyAdd(const Split& left, const Split& right, Fragment* sums) {
    Tf32Format::MultiplyAdd(left.low, right.high, sums);
    Tf32Format::MultiplyAdd(left.high, right.low, sums);
    Tf32Format::MultiplyAdd(left.high, right.high, sums);
  }

 private:
  __device__ static Split SplitWords(const Words& words, uint32_t rounding) {
    Split split;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      split.high[i] = (words[i] + rounding) & 0xFFFFE000U;
      split.low[i] = BitsAs<uint32_t>(BitsAs<float>(words[i]) - BitsAs<float>(split.high[i]));
    }
    return split;
  }
};

// Adds a *run* of kRun steps to all of `sums`. left(step, i) and right(step, j) give the words for
// the rows from 16 i and the columns from 16 j.
//
// Tensor cores truncate their sums, and over a long sum that bias would exceed float32's error. A
// run of several steps therefore starts from zero, and is then added with rounding.
template <typename Format, int kRows, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void AddSteps(Left left, Right right,
                                         WarpMatrix<kRows, kColumns>& sums) {
  constexpr int kRun = Format::kRun;
  std::array<std::array<decltype(Format::Left({})), kRows / 16>, kRun> lefts;
  ForLanes<kRun>([&](int step) {
    ForLanes<kRows / 16>([&](int i) { lefts[step][i] = Format::Left(left(step, i)); });
  });
#pragma unroll
  for (int j = 0; j < kColumns / 16; ++j) {
    WarpMatrix<kRows, 16> run;
    ForLanes<kRun>([&](int step) {
      const auto prepared = Format::Right(right(step, j));
      ForLanes<kRows / 16>([&](int i) {
        Fragment* const target = kRun > 1 ? &run.fragments[i][0] : &sums.fragments[i][2 * j];
        Format::MultiplyAdd(lefts[step][i], prepared, target);
      });
    });
    if constexpr (kRun > 1)
      run.ForEach([&](int row, int column, float sum) { sums.at(row, 4 * j + column) += sum; });
  }
}

// sums += a [kRows, kWidth] times the transpose of b [kColumns, kWidth].
template <typename Format, int kWidth, int kPitch, int kRows, int kColumns>
__device__ __forceinline__ void AddDotProducts(const typename Format::Element* a,
                                               const typename Format::Element* b,
                                               WarpMatrix<kRows, kColumns>& sums) {
  constexpr int kDepth = Format::kDepth;
#pragma unroll Format::kUnrolled
  for (int depth = 0; depth < kWidth; depth += Format::kRun * kDepth) {
    const auto left = [=](int step, int i) {
      const auto* corner = a + 16 * i * kPitch + depth + step * kDepth;
      return ptx::LoadMatrices<false>(
          [=](int r) { return corner + (r % 16 * kPitch + r / 16 * (kDepth / 2)); });
    };
    const auto right = [=](int step, int j) {
      const auto* corner = b + 16 * j * kPitch + depth + step * kDepth;
      return ptx::LoadMatrices<false>([=](int r) {
        return corner + ((r / 16 * 8 + r % 8) * kPitch + r / 8 % 2 * (kDepth / 2));
      });
    };
    AddSteps<Format>(left, right, sums);
  }
}

// sums += a [kRows, kCount] times b [kCount, kWidth].
template <typename Format, int kPitch, int kRows, int kCount, int kWidth>
__device__ __forceinline__ void AddProduct(const WarpMatrix<kRows, kCount>& a,
                                           const typename Format::Element* b,
                                           WarpMatrix<kRows, kWidth>& sums) {
  constexpr int kDepth = Format::kDepth;
#pragma unroll
  for (int depth = 0; depth < kCount; depth += Format::kRun * kDepth) {
    const auto left = [&](int step, int i) {
      return Format::FromFragments(&a.fragments[i][(depth + step * kDepth) / 8]);
    };
    const auto right = [&](int step, int j) {
      return Format::template FromRows<kPitch>(b + (depth + step * kDepth) * kPitch + 16 * j);
    };
    AddSteps<Format>(left, right, sums);
  }
}

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_WARP_PRODUCTS_CUH_
