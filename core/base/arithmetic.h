#ifndef LOCKSTEP_CORE_BASE_ARITHMETIC_H_
#define LOCKSTEP_CORE_BASE_ARITHMETIC_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace lockstep {

constexpr int64_t DivideRoundingUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Tensors start at multiples of this, which suits both CPU vectors and GPU libraries.
inline constexpr size_t kTensorAlignment = 256;

constexpr size_t AlignUp(size_t bytes, size_t alignment = kTensorAlignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;

  // The part that the two have in common. If there is none, it is empty and lies in this range.
  Range Within(const Range& other) const {
    const int64_t first = std::clamp(other.begin, begin, end);
    return {first, std::clamp(other.end, first, end)};
  }
  // At most `count` elements, after the first `skipped`.
  Range Window(int64_t skipped, int64_t count) const {
    return Within({begin + skipped, begin + skipped + count});
  }
};

// The `part`th of `parts` contiguous pieces of [0, total). Sizes differ by at most one, and the
// larger pieces come first.
constexpr Range EvenShare(int64_t total, int64_t parts, int64_t part) {
  const auto start = [&](int64_t p) { return p * (total / parts) + std::min(p, total % parts); };
  return {start(part), start(part + 1)};
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_ARITHMETIC_H_
