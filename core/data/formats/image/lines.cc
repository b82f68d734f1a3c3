#include "core/data/formats/image/lines.h"

#include <algorithm>
#include <array>
#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/data/formats/image/lines.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A sum is four times as wide as a level, so four vectors of sums make one of levels.
template <typename T>
void Mix(const Taps& taps, Lines<T> in, int64_t length, Lines<T> out) {
  constexpr hn::ScalableTag<T> kLevels;
  constexpr hn::ScalableTag<hwy::SignedFromSize<2 * sizeof(T)>> kHalfway;
  constexpr hn::ScalableTag<hwy::SignedFromSize<4 * sizeof(T)>> kSums;
  constexpr hn::Rebind<T, decltype(kSums)> kQuarter;
  constexpr int64_t kSumLanes = hn::MaxLanes(kSums);
  static_assert(4 * kSumLanes <= kLineSlack);
  const int32_t* weights = taps.weights.data();
  for (int64_t line = 0; line < std::ssize(taps.sources); ++line) {
    const Range sources = taps.sources[line];
    for (int64_t at = 0; at < length; at += 4 * kSumLanes) {
      std::array<hn::Vec<decltype(kSums)>, 4> sums;
      sums.fill(hn::Set(kSums, 1 << (Taps::kFractionBits - 1)));
      const T* source = in[sources.begin] + at;
      for (int64_t tap = 0; tap < sources.size(); ++tap, source += in.pitch) {
        const auto weight = hn::Set(kSums, weights[tap]);
        for (int i = 0; i < 4; ++i) {
          const auto levels = hn::PromoteTo(kSums, hn::LoadU(kQuarter, source + i * kSumLanes));
          sums[i] = hn::MulAdd(levels, weight, sums[i]);
        }
      }
      for (auto& sum : sums) sum = hn::ShiftRight<Taps::kFractionBits>(sum);
      hn::StoreN(hn::OrderedDemote2To(kLevels, hn::OrderedDemote2To(kHalfway, sums[0], sums[1]),
                                      hn::OrderedDemote2To(kHalfway, sums[2], sums[3])),
                 kLevels, out[line] + at, length - at);
    }
    weights += sources.size();
  }
}

// Interleaving the upper half of the rows with the lower half rotates the bits of each element's
// index by one place. After as many rounds as a row's number has bits, rows have become columns.
template <typename T>
HWY_INLINE void TransposeSquare(Lines<T> in, Lines<T> out) {
  constexpr hn::Full128<T> kRow;
  constexpr size_t kSide = hn::MaxLanes(kRow);
  std::array<hn::Vec<decltype(kRow)>, kSide> rows;
  for (size_t i = 0; i < kSide; ++i) rows[i] = hn::LoadU(kRow, in[i]);
  for (int round = 0; round < std::countr_zero(kSide); ++round) {
    decltype(rows) mixed;
    for (size_t i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(kRow, rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(kRow, rows[i], rows[i + kSide / 2]);
    }
    for (size_t i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  for (size_t i = 0; i < kSide; ++i) hn::StoreU(rows[i], kRow, out[i]);
}

// The last square along each axis overlaps the one before it.
template <typename T>
void Transpose(Lines<T> in, int64_t count, int64_t length, Lines<T> out) {
  constexpr int64_t kSide = hn::MaxLanes(hn::Full128<T>());
  if (count < kSide || length < kSide) {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < length; ++j) out[j][i] = in[i][j];
    }
    return;
  }
  for (int64_t left = 0; left < length; left += kSide) {
    for (int64_t top = 0; top < count; top += kSide) {
      const int64_t i = std::min(top, count - kSide);
      const int64_t j = std::min(left, length - kSide);
      TransposeSquare<T>({in[i] + j, in.pitch}, {out[j] + i, out.pitch});
    }
  }
}

}  // namespace
}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

template <typename T>
void MixLines(const Taps& taps, Lines<T> in, int64_t length, Lines<T> out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Mix<T>)(taps, in, length, out);
}

template <typename T>
void TransposeLines(Lines<T> in, int64_t count, int64_t length, Lines<T> out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Transpose<T>)(in, count, length, out);
}

template void MixLines(const Taps&, Lines<uint8_t>, int64_t, Lines<uint8_t>);
template void MixLines(const Taps&, Lines<uint16_t>, int64_t, Lines<uint16_t>);
template void TransposeLines(Lines<uint8_t>, int64_t, int64_t, Lines<uint8_t>);
template void TransposeLines(Lines<uint16_t>, int64_t, int64_t, Lines<uint16_t>);

}  // namespace lockstep
#endif
