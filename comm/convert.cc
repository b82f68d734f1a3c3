#include "comm/convert.h"

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/convert.cc"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::comm::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The division is in the wider of the two types.
template <typename From, typename To>
void ConvertAs(const char* source, size_t count, int divisor, char* target) {
  using Wide = std::conditional_t<(sizeof(From) > sizeof(To)), From, To>;
  const hn::ScalableTag<Wide> wide;
  const hn::Rebind<From, decltype(wide)> from;
  const hn::Rebind<To, decltype(wide)> to;
  const auto* in = reinterpret_cast<const From*>(source);
  auto* out = reinterpret_cast<To*>(target);
  const auto convert = [&](auto values) HWY_ATTR {
    if constexpr (sizeof(From) < sizeof(To)) {
      return hn::PromoteTo(to, values);
    } else if constexpr (sizeof(From) > sizeof(To)) {
      return hn::DemoteTo(to, values / hn::Set(wide, static_cast<Wide>(divisor)));
    } else {
      return values / hn::Set(wide, static_cast<Wide>(divisor));
    }
  };
  size_t i = 0;
  for (; i + hn::Lanes(wide) <= count; i += hn::Lanes(wide))
    hn::StoreU(convert(hn::LoadU(from, in + i)), to, out + i);
  hn::StoreN(convert(hn::LoadN(from, in + i, count - i)), to, out + i, count - i);
}

void WidenHalves(DType dtype, const char* values, size_t count, char* addends) {
  (dtype == DType::kBF16 ? ConvertAs<hwy::bfloat16_t, float>
                         : ConvertAs<hwy::float16_t, float>)(values, count, 1, addends);
}

void DivideSums(DType dtype, const char* sums, size_t count, int divisor, char* values) {
  (dtype == DType::kBF16  ? ConvertAs<float, hwy::bfloat16_t>
   : dtype == DType::kF16 ? ConvertAs<float, hwy::float16_t>
   : dtype == DType::kF32 ? ConvertAs<float, float>
                          : ConvertAs<double, double>)(sums, count, divisor, values);
}

}  // namespace
}  // namespace lockstep::comm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::comm {

HWY_EXPORT(WidenHalves);
HWY_EXPORT(DivideSums);

void Widen(DType dtype, const char* values, int64_t count, char* addends) {
  HWY_DYNAMIC_DISPATCH(WidenHalves)(dtype, values, count, addends);
}

void Narrow(DType dtype, const char* sums, int64_t count, int divisor, char* values) {
  if (dtype == SummedType(dtype) && divisor == 1) {
    std::memcpy(values, sums, count * SizeOf(dtype));
  } else {
    HWY_DYNAMIC_DISPATCH(DivideSums)(dtype, sums, count, divisor, values);
  }
}

}  // namespace lockstep::comm
#endif
