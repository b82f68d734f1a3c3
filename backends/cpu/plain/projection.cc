#include "backends/cpu/plain/projection.h"

#include <algorithm>
#include <array>

#include "ops/sums.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/plain/projection.cc"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Works in float64, where the square of a float32 can neither overflow nor underflow.
template <bool kSigns, bool kSquares>
Projection ProjectAs(const float* x, int64_t count, const double* signs) {
  const hn::ScalableTag<double> doubles;
  const hn::Rebind<float, decltype(doubles)> floats;
  constexpr int64_t kLanes = hn::MaxLanes(doubles);
  constexpr int64_t kAhead = 512;
  // Each sum has four accumulators, so that an addition need not wait for the previous one.
  const auto zero = hn::Zero(doubles);
  auto sum_a = zero, sum_b = zero, sum_c = zero, sum_d = zero;
  auto size_a = zero, size_b = zero, size_c = zero, size_d = zero;
  const auto add = [&](auto narrow, const double* own_signs, auto& sum, auto& size) HWY_ATTR {
    const auto wide = hn::PromoteTo(doubles, narrow);
    if (kSigns) sum = hn::MulAdd(wide, hn::LoadU(doubles, own_signs), sum);
    size = kSquares ? hn::MulAdd(wide, wide, size) : size + hn::Abs(wide);
  };
  for (int64_t first = 0; first < count; first += kSignPeriod) {
    const float* values = x + first;
    const int64_t end = std::min(kSignPeriod, count - first);
    int64_t at = 0;
    for (; at + 4 * kLanes <= end; at += 4 * kLanes) {
      for (int64_t line = 0; line < 4 * kLanes; line += 16)
        __builtin_prefetch(values + at + line + kAhead, /*rw=*/0, /*locality=*/2);
      const auto add_whole = [&](int64_t offset, auto& sum, auto& size) HWY_ATTR {
        add(hn::LoadU(floats, values + at + offset), signs + at + offset, sum, size);
      };
      add_whole(0, sum_a, size_a);
      add_whole(kLanes, sum_b, size_b);
      add_whole(2 * kLanes, sum_c, size_c);
      add_whole(3 * kLanes, sum_d, size_d);
    }
    for (; at < end; at += kLanes)
      add(hn::LoadN(floats, values + at, end - at), signs + at, sum_a, size_a);
  }
  return {hn::ReduceSum(doubles, (sum_a + sum_b) + (sum_c + sum_d)),
          hn::ReduceSum(doubles, (size_a + size_b) + (size_c + size_d))};
}

Projection ProjectFloats(const float* x, int64_t count, const double* signs, bool uses_signs,
                         bool squares) {
  if (!uses_signs)
    return (squares ? ProjectAs<false, true> : ProjectAs<false, false>)(x, count, signs);
  return (squares ? ProjectAs<true, true> : ProjectAs<true, false>)(x, count, signs);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(ProjectFloats);

alignas(64) constexpr std::array<double, kSignPeriod> kSignTable = [] {
  std::array<double, kSignPeriod> table{};
  for (int64_t i = 0; i < kSignPeriod; ++i) table[i] = ProjectionSign(i);
  return table;
}();

}  // namespace

Projection Project(const float* x, int64_t count, bool uses_signs, bool squares) {
  return HWY_DYNAMIC_DISPATCH(ProjectFloats)(x, count, kSignTable.data(), uses_signs, squares);
}

// A scalar loop is enough for float64, in which no gradient is kept.
Projection Project(const double* x, int64_t count, bool uses_signs, bool squares) {
  Projection row = {};
  for (int64_t i = 0; i < count; ++i) {
    if (uses_signs) row.signed_sum += x[i] * kSignTable[i % kSignPeriod];
    row.size += squares ? x[i] * x[i] : std::abs(x[i]);
  }
  return row;
}

}  // namespace lockstep::cpu
#endif
