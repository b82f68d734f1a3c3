// A *block* is a few rows of one panel, whose sums fill the registers.

#include "backends/cpu/tile_dots.h"

#include <immintrin.h>

#include <cstring>

#define LOCKSTEP_DOTS __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

namespace lockstep::cpu {
namespace {

constexpr int64_t kDotLanes = 16;
constexpr int64_t kLineBytes = 64;
constexpr int64_t kLineNumbers = kLineBytes / sizeof(BFloat16);

// The address need not be valid.
inline void FetchToLevel2(const void* line) { __builtin_prefetch(line, /*rw=*/0, /*locality=*/2); }

template <int64_t kCount>
__attribute__((always_inline)) inline void FetchNumbers(ConstFloatPtr first) {
  if (first.is_bf16()) {
    for (int64_t at = 0; at < kCount; at += kLineNumbers) FetchToLevel2(first.bf16() + at);
  } else {
    for (int64_t at = 0; at < kCount; at += kDotLanes) FetchToLevel2(first.f32() + at);
  }
}

LOCKSTEP_DOTS inline __m512 LoadWidened(ConstFloatPtr from, __mmask16 lanes) {
  if (!from.is_bf16()) return _mm512_maskz_loadu_ps(lanes, from.data());
  const __m512i words =
      _mm512_maskz_cvtepu16_epi32(lanes, _mm256_maskz_loadu_epi16(lanes, from.data()));
  return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(lanes, words, 16));
}

LOCKSTEP_DOTS inline void StoreRounded(__m512 values, FloatPtr to, __mmask16 lanes) {
  if (!to.is_bf16()) return _mm512_mask_storeu_ps(to.data(), lanes, values);
  _mm256_mask_storeu_epi16(to.data(), lanes, reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(values)));
}

template <int kRows, int kVectors>
struct DotBlock {
  // Takes the first `count` numbers of each row, which are one pair or half of one.
  LOCKSTEP_DOTS __attribute__((always_inline)) void Add(const BFloat16* a, int64_t a_stride,
                                                        const BFloat16* pairs, size_t count) {
    __m512i right[kVectors];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = _mm512_loadu_si512(pairs + 2 * kDotLanes * v);
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      int32_t pair = 0;
      std::memcpy(&pair, a + r * a_stride, count * sizeof(BFloat16));
      const auto left = reinterpret_cast<__m512bh>(_mm512_set1_epi32(pair));
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = _mm512_dpbf16_ps(sums[r][v], reinterpret_cast<__m512bh>(right[v]), left);
    }
  }

  __m512 sums[kRows][kVectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops alignment.
};

class DotProduct {
 public:
  DotProduct(const TileShape& shape, const BFloat16* a, const BFloat16* packed_b, FloatPtr c,
             TileExtras extras)
      : s_(shape), layout_(shape.b_layout()), a_(a), b_(packed_b), c_(c), extras_(extras) {
    if (shape.adds) extras_.addend = c;
  }

  // Does the rows from `first` on, kRows at a time and then in smaller blocks.
  template <int kRows, int kVectors>
  LOCKSTEP_DOTS void Run(int64_t first = 0) {
    for (; first + kRows <= s_.rows; first += kRows) {
      for (int64_t column = 0; column < s_.columns; column += kVectors * kDotLanes)
        RunBlock<kRows, kVectors>(first, column);
    }
    if constexpr (kRows > 1) {
      if (first < s_.rows) Run<(kRows > 4 ? 4 : kRows / 2), kVectors>(first);
    }
  }

 private:
  template <int kRows, int kVectors>
  LOCKSTEP_DOTS __attribute__((noinline)) void RunBlock(int64_t row, int64_t column) {
    constexpr int64_t kWidth = kVectors * kDotLanes;
    const int64_t depth = s_.depth;
    const int64_t stride = s_.a_stride;
    const BFloat16* const a = a_ + row * stride;
    const BFloat16* const b = b_ + column * layout_.padded_depth();
    // The results of the block below are prefetched a row at a time, as a burst would stall.
    int64_t below = extras_.c_is_cold ? row + kRows : row + 2 * kRows;
    DotBlock<kRows, kVectors> block = {};
    int64_t k = 0;
    while (k + kLineNumbers <= depth) {
      if (column == 0) {
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) FetchToLevel2(a + (kRows + r) * stride + k);
      }
      if (below < row + 2 * kRows) FetchResults<kWidth>(below++, column);
      FetchUpcoming();
#pragma GCC unroll 2
      for (int64_t i = 0; i < kLineNumbers; i += 2, k += 2)
        block.Add(a + k, stride, b + k * kWidth, 2);
    }
    while (below < row + 2 * kRows) FetchResults<kWidth>(below++, column);
    for (; k + 2 <= depth; k += 2) block.Add(a + k, stride, b + k * kWidth, 2);
    if (k < depth) block.Add(a + k, stride, b + k * kWidth, 1);
    Store(block, row, column);
  }

  template <int kRows, int kVectors>
  LOCKSTEP_DOTS __attribute__((always_inline)) void Store(DotBlock<kRows, kVectors>& block,
                                                          int64_t row, int64_t column) const {
    const int64_t stride = s_.c_stride;
    const int64_t columns = s_.columns - column;
    const auto lanes = [=](int v) {
      return static_cast<__mmask16>(
          (1U << std::clamp<int64_t>(columns - v * kDotLanes, 0, kDotLanes)) - 1);
    };
    const auto for_each = [&](auto visit) LOCKSTEP_DOTS __attribute__((always_inline)) {
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) visit(block.sums[r][v], r, v * kDotLanes, lanes(v));
      }
    };
    const auto add = [&](const auto* terms, int64_t step) LOCKSTEP_DOTS
        __attribute__((always_inline)) {
          for_each([=](__m512& sum, int r, int64_t at, __mmask16 mask)
                       LOCKSTEP_DOTS { sum += LoadWidened(terms + r * step + at, mask); });
        };
    const auto store = [&](auto* c) LOCKSTEP_DOTS __attribute__((always_inline)) {
      for_each([=](__m512& sum, int r, int64_t at, __mmask16 mask)
                   LOCKSTEP_DOTS { StoreRounded(sum, c + r * stride + at, mask); });
    };
    if (s_.has_bias) add(extras_.bias + column, 0);
    if (extras_.addend) {
      const ConstFloatPtr addend = extras_.addend + (row * stride + column);
      addend.is_bf16() ? add(addend.bf16(), stride) : add(addend.f32(), stride);
    }
    const FloatPtr c = c_ + (row * stride + column);
    c.is_bf16() ? store(c.bf16()) : store(c.f32());
  }

  template <int64_t kWidth>
  __attribute__((always_inline)) void FetchResults(int64_t row, int64_t column) const {
    const int64_t first = row * s_.c_stride + column;
    FetchNumbers<kWidth>(c_ + first);
    if (extras_.addend && extras_.addend.data() != c_.data())
      FetchNumbers<kWidth>(extras_.addend + first);
  }

  void FetchUpcoming() {
    UpcomingRows& rows = extras_.upcoming;
    for (int i = 0; i < 2 && rows.count > 0; ++i) {
      FetchToLevel2(rows.first + fetched_);
      fetched_ += kLineBytes;
      if (fetched_ < rows.bytes) continue;
      rows = {rows.first + rows.stride, rows.stride, rows.bytes, rows.count - 1};
      fetched_ = 0;
    }
  }

  const TileShape s_;
  const PackedLayout layout_;
  const BFloat16* a_;
  const BFloat16* b_;
  FloatPtr c_;
  TileExtras extras_;
  int64_t fetched_ = 0;  // The bytes of the first upcoming row that have been.
};

}  // namespace

void MultiplyByDots(const TileShape& shape, const BFloat16* a, const BFloat16* packed_b, FloatPtr c,
                    TileExtras extras) {
  DotProduct product(shape, a, packed_b, c, extras);
  switch (shape.b_layout().panel_width() / kDotLanes) {
    case 1:
      return product.Run<12, 1>();
    case 2:
      return product.Run<8, 2>();
    case 3:
      return product.Run<8, 3>();
    default:
      return product.Run<6, 4>();
  }
}

}  // namespace lockstep::cpu

#undef LOCKSTEP_DOTS
