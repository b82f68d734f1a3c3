#include "backends/host/sum.h"

#include "core/collective/signature.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/host/sum.cc"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
void SumAs(std::span<const char* const> sources, size_t count, char* target) {
  const hn::ScalableTag<T> tag;
  const size_t lanes = hn::Lanes(tag);
  const auto at = [](const char* data, size_t i) { return reinterpret_cast<const T*>(data) + i; };
  T* out = reinterpret_cast<T*>(target);
  size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    auto sum = hn::LoadU(tag, at(sources[0], i));
    for (const char* source : sources.subspan(1)) sum = sum + hn::LoadU(tag, at(source, i));
    hn::StoreU(sum, tag, out + i);
  }
  for (; i < count; ++i) {
    T sum = *at(sources[0], i);
    for (const char* source : sources.subspan(1)) sum += *at(source, i);
    out[i] = sum;
  }
}

// Integers are added as unsigned ones, which wrap.
void SumAnyType(DType dtype, std::span<const char* const> sources, size_t count, char* target) {
  if (dtype == DType::kF32) return SumAs<float>(sources, count, target);
  if (dtype == DType::kF64) return SumAs<double>(sources, count, target);
  if (dtype == DType::kI32) return SumAs<uint32_t>(sources, count, target);
  return SumAs<uint64_t>(sources, count, target);
}

}  // namespace
}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::host {

HWY_EXPORT(SumAnyType);

void Sum(DType dtype, std::span<const char* const> sources, int64_t count, char* target) {
  CHECK(CanSum(dtype));
  HWY_DYNAMIC_DISPATCH(SumAnyType)(dtype, sources, count, target);
}

}  // namespace lockstep::host
#endif
