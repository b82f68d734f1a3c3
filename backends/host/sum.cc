#include "backends/host/sum.h"

#include <array>

#include "absl/container/fixed_array.h"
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

using WordTag = hn::ScalableTag<uint64_t>;
constexpr size_t kWords = hn::MaxLanes(WordTag());
constexpr size_t kVectorBytes = kWords * sizeof(uint64_t);
constexpr size_t kBlockBytes = 4 * kVectorBytes;  // What one turn of a main loop takes.

// Prefetching for a write takes the line from another core's cache in one trip. Reading and then
// writing would take two.
HWY_INLINE void FetchToWrite(const char* line) { asm("prefetchw (%0)" : : "r"(line)); }

// Keeps Fletcher's two sums for each lane. A last vector that is not full is padded with zeros.
class alignas(kVectorBytes) LaneSums {
 public:
  // This is no constructor, since containers are compiled without the vector instructions.
  HWY_INLINE void Start() { plain_ = weighted_ = hn::Zero(WordTag()); }

  template <typename... Vectors>
  HWY_INLINE void Add(Vectors... vectors) {
    (AddWords(hn::BitCast(WordTag(), vectors)), ...);
  }

  HWY_INLINE FletcherSums Total() const {
    std::array<uint64_t, kWords> lanes;
    hn::StoreU(weighted_, WordTag(), lanes.data());
    uint64_t weighted = 0;
    for (const uint64_t lane : lanes) weighted = weighted * 0x9e3779b97f4a7c15 + lane;
    return {hn::ReduceSum(WordTag(), plain_), weighted};
  }

 private:
  // The high half is added again lower down. Otherwise it would soon overflow without a trace, and
  // an array of round numbers such as 2.0 would have the checksum of zeros.
  HWY_INLINE void AddWords(hn::Vec<WordTag> words) {
    plain_ = plain_ + words;
    weighted_ = weighted_ + (plain_ + hn::ShiftRight<32>(plain_));
  }

  hn::Vec<WordTag> plain_;
  hn::Vec<WordTag> weighted_;
};

template <bool kCopies>
FletcherSums ReadBytes(const char* data, size_t bytes, char* copy) {
  const hn::ScalableTag<uint8_t> tag;
  const auto* in = reinterpret_cast<const uint8_t*>(data);
  auto* out = reinterpret_cast<uint8_t*>(copy);
  LaneSums sums;
  sums.Start();
  size_t i = 0;
  for (; i + kBlockBytes <= bytes; i += kBlockBytes) {
    for (size_t line = 0; line < kBlockBytes && bytes - i >= kAheadBytes + kBlockBytes;
         line += kLineBytes) {
      __builtin_prefetch(data + i + kAheadBytes + line);
      if (kCopies) FetchToWrite(copy + i + kAheadBytes + line);
    }
    HWY_UNROLL(4)
    for (size_t at = 0; at < kBlockBytes; at += kVectorBytes) {
      const auto vector = hn::LoadU(tag, in + i + at);
      sums.Add(vector);
      if (kCopies) hn::StoreU(vector, tag, out + i + at);
    }
  }
  for (; i < bytes; i += kVectorBytes) {
    const auto vector = hn::LoadN(tag, in + i, bytes - i);
    sums.Add(vector);
    if (kCopies) hn::StoreN(vector, tag, out + i, bytes - i);
  }
  return sums.Total();
}

FletcherSums ChecksumBytes(const char* data, size_t bytes, char* copy) {
  return copy == nullptr ? ReadBytes<false>(data, bytes, copy) : ReadBytes<true>(data, bytes, copy);
}

// The sum of two ranks, which keeps both checksums in registers and is faster for it. It
// leaves the last elements, and returns how many it has summed.
template <typename T>
HWY_INLINE size_t SumPair(const T* own, const T* peer, size_t count, std::span<char* const> targets,
                          LaneSums& of_peer, LaneSums& of_result) {
  const hn::ScalableTag<T> tag;
  constexpr size_t kLine = kLineBytes / sizeof(T);
  constexpr size_t kAhead = kAheadBytes / sizeof(T);
  T* const first = reinterpret_cast<T*>(targets[0]);
  T* const second = reinterpret_cast<T*>(targets[1]);
  LaneSums read = of_peer;
  size_t i = 0;
  for (; i + kLine + kAhead <= count; i += kLine) {
    FetchToWrite(reinterpret_cast<const char*>(first + i + kAhead));
    FetchToWrite(reinterpret_cast<const char*>(second + i + kAhead));
    HWY_UNROLL(4)
    for (size_t j = i; j < i + kLine; j += hn::MaxLanes(tag)) {
      const auto addend = hn::LoadU(tag, peer + j);
      const auto sum = hn::LoadU(tag, own + j) + addend;
      read.Add(addend);
      of_result.Add(sum);
      hn::StoreU(sum, tag, first + j);
      hn::StoreU(sum, tag, second + j);
    }
  }
  of_peer = read;
  return i;
}

template <typename T, bool kChecks>
FletcherSums SumAs(std::span<const char* const> sources, size_t count,
                   std::span<char* const> targets, size_t own, std::span<FletcherSums> read) {
  const hn::ScalableTag<T> tag;
  constexpr size_t kLanes = hn::MaxLanes(tag);
  const auto at = [](const char* data, size_t i) { return reinterpret_cast<const T*>(data) + i; };
  absl::FixedArray<LaneSums, 16> of_sources(read.size());
  for (LaneSums& sums : of_sources) sums.Start();
  LaneSums of_result;
  of_result.Start();
  size_t i = 0;
  if (kChecks && sources.size() == 2 && targets.size() == 2) {
    i = SumPair(at(sources[own], 0), at(sources[1 - own], 0), count, targets, of_sources[1 - own],
                of_result);
  }
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    const auto load = [&](size_t source, size_t vector) HWY_ATTR {
      return hn::LoadU(tag, at(sources[source], i + vector * kLanes));
    };
    auto a = load(0, 0), b = load(0, 1), c = load(0, 2), d = load(0, 3);
    if (kChecks && own != 0) of_sources[0].Add(a, b, c, d);
    for (size_t source = 1; source < sources.size(); ++source) {
      auto e = load(source, 0), f = load(source, 1), g = load(source, 2), h = load(source, 3);
      a = a + e;
      b = b + f;
      c = c + g;
      d = d + h;
      if (kChecks && source != own) of_sources[source].Add(e, f, g, h);
    }
    if (kChecks) of_result.Add(a, b, c, d);
    for (char* target : targets) {
      T* out = reinterpret_cast<T*>(target) + i;
      for (size_t line = 0;
           line < kBlockBytes && (count - i) * sizeof(T) >= kAheadBytes + kBlockBytes;
           line += kLineBytes) {
        FetchToWrite(target + i * sizeof(T) + kAheadBytes + line);
      }
      hn::StoreU(a, tag, out);
      hn::StoreU(b, tag, out + kLanes);
      hn::StoreU(c, tag, out + 2 * kLanes);
      hn::StoreU(d, tag, out + 3 * kLanes);
    }
  }
  for (; i < count; i += kLanes) {
    const auto load = [&](size_t source) HWY_ATTR {
      const auto vector = hn::LoadN(tag, at(sources[source], i), count - i);
      if (kChecks && source != own) of_sources[source].Add(vector);
      return vector;
    };
    auto sum = load(0);
    for (size_t source = 1; source < sources.size(); ++source) sum = sum + load(source);
    if (kChecks) of_result.Add(sum);
    for (char* target : targets) hn::StoreN(sum, tag, reinterpret_cast<T*>(target) + i, count - i);
  }
  for (size_t source = 0; source < read.size(); ++source) {
    if (source != own) read[source] = of_sources[source].Total();
  }
  return of_result.Total();
}

// Takes checksums only if `read` is not empty. Integers are added as unsigned ones, which wrap.
FletcherSums SumAnyType(DType dtype, std::span<const char* const> sources, size_t count,
                        std::span<char* const> targets, size_t own, std::span<FletcherSums> read) {
  const auto sum_as = [&]<typename T>(T) {
    return read.empty() ? SumAs<T, false>(sources, count, targets, own, read)
                        : SumAs<T, true>(sources, count, targets, own, read);
  };
  if (dtype == DType::kF32) return sum_as(float{});
  if (dtype == DType::kF64) return sum_as(double{});
  if (dtype == DType::kI32) return sum_as(uint32_t{});
  return sum_as(uint64_t{});
}

}  // namespace
}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::host {

HWY_EXPORT(ChecksumBytes);
HWY_EXPORT(SumAnyType);

FletcherSums ChecksumOf(const char* data, size_t bytes, char* copy) {
  return HWY_DYNAMIC_DISPATCH(ChecksumBytes)(data, bytes, copy);
}

void Sum(DType dtype, std::span<const char* const> sources, int64_t count,
         std::span<char* const> targets) {
  CHECK(CanSum(dtype));
  HWY_DYNAMIC_DISPATCH(SumAnyType)(dtype, sources, count, targets, 0, {});
}

FletcherSums SumAndChecksum(DType dtype, std::span<const char* const> sources, int64_t count,
                            std::span<char* const> targets, size_t own,
                            std::span<FletcherSums> read) {
  CHECK(CanSum(dtype) && read.size() == sources.size());
  return HWY_DYNAMIC_DISPATCH(SumAnyType)(dtype, sources, count, targets, own, read);
}

}  // namespace lockstep::host
#endif
