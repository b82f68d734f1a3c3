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

constexpr size_t kLineBytes = 64;
constexpr size_t kAheadBytes = 2048;

// Prefetching for a write takes the line from another core's cache in one trip. Reading and then
// writing would take two.
HWY_INLINE void FetchToWrite(const char* line) { asm("prefetchw (%0)" : : "r"(line)); }

template <typename T>
void SumAs(std::span<const char* const> sources, size_t count, std::span<char* const> targets) {
  const hn::ScalableTag<T> tag;
  constexpr size_t kLanes = hn::MaxLanes(tag);
  const auto at = [](const char* data, size_t i) { return reinterpret_cast<const T*>(data) + i; };
  size_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    const auto load = [&](const char* source, size_t vector)
                          HWY_ATTR { return hn::LoadU(tag, at(source, i + vector * kLanes)); };
    auto a = load(sources[0], 0), b = load(sources[0], 1), c = load(sources[0], 2),
         d = load(sources[0], 3);
    for (const char* source : sources.subspan(1)) {
      a = a + load(source, 0);
      b = b + load(source, 1);
      c = c + load(source, 2);
      d = d + load(source, 3);
    }
    for (char* target : targets) {
      T* out = reinterpret_cast<T*>(target) + i;
      for (size_t line = 0;
           line < 4 * sizeof(a) && (count - i) * sizeof(T) >= kAheadBytes + 4 * sizeof(a);
           line += kLineBytes) {
        FetchToWrite(target + i * sizeof(T) + kAheadBytes + line);
      }
      hn::StoreU(a, tag, out);
      hn::StoreU(b, tag, out + kLanes);
      hn::StoreU(c, tag, out + 2 * kLanes);
      hn::StoreU(d, tag, out + 3 * kLanes);
    }
  }
  for (; i + kLanes <= count; i += kLanes) {
    auto sum = hn::LoadU(tag, at(sources[0], i));
    for (const char* source : sources.subspan(1)) sum = sum + hn::LoadU(tag, at(source, i));
    for (char* target : targets) hn::StoreU(sum, tag, reinterpret_cast<T*>(target) + i);
  }
  for (; i < count; ++i) {
    T sum = *at(sources[0], i);
    for (const char* source : sources.subspan(1)) sum += *at(source, i);
    for (char* target : targets) reinterpret_cast<T*>(target)[i] = sum;
  }
}

// Integers are added as unsigned ones, which wrap.
void SumAnyType(DType dtype, std::span<const char* const> sources, size_t count,
                std::span<char* const> targets) {
  if (dtype == DType::kF32) return SumAs<float>(sources, count, targets);
  if (dtype == DType::kF64) return SumAs<double>(sources, count, targets);
  if (dtype == DType::kI32) return SumAs<uint32_t>(sources, count, targets);
  return SumAs<uint64_t>(sources, count, targets);
}

}  // namespace
}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::host {

HWY_EXPORT(SumAnyType);

void Sum(DType dtype, std::span<const char* const> sources, int64_t count,
         std::span<char* const> targets) {
  CHECK(CanSum(dtype));
  HWY_DYNAMIC_DISPATCH(SumAnyType)(dtype, sources, count, targets);
}

}  // namespace lockstep::host
#endif
