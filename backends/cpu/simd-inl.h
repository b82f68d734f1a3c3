// The vector types and formulas of the instruction set that Highway is compiling for. Include it
// after hwy/foreach_target.h; the guard below lets it in once for each instruction set.

#include <cstdint>

#include "backends/cpu/kernels.h"
#include "ops/optimizers.h"

#if defined(LOCKSTEP_BACKENDS_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_BACKENDS_CPU_SIMD_INL_H_
#undef LOCKSTEP_BACKENDS_CPU_SIMD_INL_H_
#else
#define LOCKSTEP_BACKENDS_CPU_SIMD_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kReals;
inline constexpr hn::ScalableTag<uint32_t> kWords;
inline constexpr int64_t kLanes = hn::MaxLanes(kReals);
using Real = hn::Vec<hn::ScalableTag<float>>;
using Word = hn::Vec<hn::ScalableTag<uint32_t>>;

#define LOCKSTEP_MATH HWY_INLINE

using hn::ShiftRight;
HWY_INLINE Real Splat(float x) { return hn::Set(kReals, x); }
HWY_INLINE Word SplatWord(uint32_t x) { return hn::Set(kWords, x); }
#if HWY_TARGET <= HWY_AVX3
// This takes half the instructions of Highway's Exp, because AVX-512 scales by a power of two in
// one instruction. The remainder lies within ln(2) / 2 of zero, where the polynomial's error is
// less than one rounding.
HWY_INLINE Real Exp(Real x) {
  x = hn::IfThenElse(hn::Abs(x) > Splat(128), hn::CopySign(Splat(128), x), x);
  const Real power = hn::Round(x * Splat(1.44269504F));
  const Real rest =
      hn::NegMulAdd(power, Splat(1.42860682e-6F), hn::NegMulAdd(power, Splat(0.693145752F), x));
  const Real square = rest * rest;
  const Real high = hn::MulAdd(square, Splat(0.00138145598F),
                               hn::MulAdd(rest, Splat(0.0083687357F), Splat(0.0416683899F)));
  const Real tail =
      hn::MulAdd(square, high, hn::MulAdd(rest, Splat(0.166665205F), Splat(0.499999934F)));
  return hn::MulByFloorPow2(hn::MulAdd(square, tail, rest) + Splat(1), power);
}
#else
// Highway's Exp and Tanh may turn NaN into a number, which would hide a diverged model.
HWY_INLINE Real Exp(Real x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(kReals, x)); }
#endif
HWY_INLINE Real Tanh(Real x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kReals, x)); }
HWY_INLINE Real Quotient(Real a, Real b) { return a / b; }

#include "ops/elementwise_math.inc"

// Vectors that stay in registers if they are only indexed within Unroll.
template <int kCount>
struct Reals {
  HWY_INLINE Real& operator[](int index) { return vectors[index]; }
  HWY_INLINE const Real& operator[](int index) const { return vectors[index]; }

  Real vectors[kCount];  // NOLINT(modernize-avoid-c-arrays): std::array would drop their alignment.
};

// Calls body(0) to body(kCount - 1), with no loop.
template <int kCount, typename Body>
HWY_INLINE HWY_FLATTEN void Unroll(const Body& body) {
  if constexpr (kCount > 0) {
    Unroll<kCount - 1>(body);
    body(kCount - 1);
  }
}

// bf16 numbers are handled as their bits, which fill half a vector.
inline constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kHalves;
using Halves = hn::Vec<decltype(kHalves)>;

HWY_INLINE Real Widen(Halves bits) {
  return hn::BitCast(kReals, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
}
// Rounds as BFloat16::From does. The result is in each word's upper half, and the lower is garbage.
HWY_INLINE Word RoundUpperHalves(Real values) {
  const Word bits = hn::BitCast(kWords, values);
  const Word rounded = bits + SplatWord(0x7FFF) + (hn::ShiftRight<16>(bits) & SplatWord(1));
  return hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(values)), bits | SplatWord(0x400000),
                        rounded);
}
HWY_INLINE Halves Narrow(Real values) {
  return hn::TruncateTo(kHalves, hn::ShiftRight<16>(RoundUpperHalves(values)));
}

// Prefetches some way ahead in an array that is being read in order.
HWY_INLINE void FetchAhead(ConstFloatPtr element) {
  __builtin_prefetch(static_cast<const char*>(element.data()) + 2048, /*rw=*/0, /*locality=*/2);
}

// A run of `count` elements, at most a vector's worth, that starts at index `at` of any array.
template <bool kFull>
struct Lanes {
  int64_t at;
  int64_t count;

  // Lanes past the end are zero.
  template <typename T>
  HWY_INLINE auto Load(const T* array) const {
    const hn::ScalableTag<T> tag;
    return kFull ? hn::LoadU(tag, array + at) : hn::LoadN(tag, array + at, count);
  }
  HWY_INLINE Real Load(const BFloat16* array) const {
    const uint16_t* bits = &array[at].bits;
    return Widen(kFull ? hn::LoadU(kHalves, bits) : hn::LoadN(kHalves, bits, count));
  }
  HWY_INLINE Real Load(ConstFloatPtr array) const {
    return array.is_bf16() ? Load(array.bf16()) : Load(array.f32());
  }
  HWY_INLINE void FetchAhead(ConstFloatPtr array) const {
    array.is_bf16() ? HWY_NAMESPACE::FetchAhead(array.bf16() + at)
                    : HWY_NAMESPACE::FetchAhead(array.f32() + at);
  }
  // Replaces the lanes past the end.
  HWY_INLINE Real Padded(Real values, Real padding) const {
    return kFull ? values : hn::IfThenElse(hn::FirstN(kReals, count), values, padding);
  }
  template <typename T, typename Vector>
  HWY_INLINE void Store(Vector values, T* array) const {
    const hn::ScalableTag<T> tag;
    kFull ? hn::StoreU(values, tag, array + at) : hn::StoreN(values, tag, array + at, count);
  }
  HWY_INLINE void Store(Real values, BFloat16* array) const {
    uint16_t* bits = &array[at].bits;
    kFull ? hn::StoreU(Narrow(values), kHalves, bits)
          : hn::StoreN(Narrow(values), kHalves, bits, count);
  }
  HWY_INLINE void Store(Real values, FloatPtr array) const {
    array.is_bf16() ? Store(values, array.bf16()) : Store(values, array.f32());
  }
};

// Calls `body` with Lanes that cover `range`. The tail runs the same instructions as the rest, so
// an element's result does not depend on where it falls.
template <typename Body>
HWY_INLINE void ForEachVector(Range range, const Body& body) {
  int64_t at = range.begin;
  for (; at + kLanes <= range.end; at += kLanes) body(Lanes<true>{at, kLanes});
  if (at < range.end) body(Lanes<false>{at, range.end - at});
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
