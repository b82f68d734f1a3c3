#include "core/data/formats/image/lines.h"

#include <algorithm>
#include <array>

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

// A square's rows have 128 bits.
template <typename T>
constexpr int64_t kSide = hn::MaxLanes(hn::Full128<T>());

// Loads the first row of each of the squares that lie one below the other.
template <typename D, typename T>
HWY_INLINE hn::Vec<D> LoadSquareRows(D d, const T* row, int64_t pitch) {
  if constexpr (hn::MaxLanes(D()) == kSide<T>) {
    return hn::LoadU(d, row);
  } else {
    constexpr hn::Half<D> kHalf;
    return hn::Combine(d, LoadSquareRows(kHalf, row + hn::MaxLanes(kHalf) * pitch, pitch),
                       LoadSquareRows(kHalf, row, pitch));
  }
}

// Interleaving the upper half of a square's rows with the lower half rotates the bits of each
// element's index by one place. After as many rounds as a row's number has bits, rows have become
// columns. Each 128 bits of a vector hold a square of their own.
template <typename D, typename T>
HWY_INLINE void TransposeSquares(D d, Lines<T> in, Lines<T> out) {
  std::array<hn::Vec<D>, kSide<T>> rows;
  for (int64_t i = 0; i < kSide<T>; ++i) rows[i] = LoadSquareRows(d, in[i], in.pitch);
  for (int64_t done = 1; done < kSide<T>; done *= 2) {
    decltype(rows) mixed;
    for (int64_t i = 0; i < kSide<T> / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, rows[i], rows[i + kSide<T> / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, rows[i], rows[i + kSide<T> / 2]);
    }
    for (int64_t i = 0; i < kSide<T>; ++i) rows[i] = mixed[i];
  }
  for (int64_t i = 0; i < kSide<T>; ++i) hn::StoreU(rows[i], d, out[i]);
}

// The last piece along each axis overlaps the one before it.
template <typename T, typename D = hn::ScalableTag<T>>
void Transpose(Lines<T> in, int64_t count, int64_t length, Lines<T> out) {
  constexpr int64_t kRows = hn::MaxLanes(D());
  if (count >= kRows && length >= kSide<T>) {
    for (int64_t top = 0; top < count; top += kRows) {
      for (int64_t left = 0; left < length; left += kSide<T>) {
        const int64_t i = std::min(top, count - kRows);
        const int64_t j = std::min(left, length - kSide<T>);
        TransposeSquares(D(), Lines<T>{in[i] + j, in.pitch}, Lines<T>{out[j] + i, out.pitch});
      }
    }
  } else if constexpr (kRows > kSide<T>) {
    Transpose<T, hn::Half<D>>(in, count, length, out);
  } else {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < length; ++j) out[j][i] = in[i][j];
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
