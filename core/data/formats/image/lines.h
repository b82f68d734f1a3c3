// The vectorized loops of a resize. A line is a run of levels, and a pitch is the distance between
// the starts of two lines. T is uint8_t or uint16_t.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_LINES_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_LINES_H_

#include <cstdint>
#include <vector>

#include "core/base/arithmetic.h"

namespace lockstep {

template <typename T>
struct Lines {
  T* first;
  int64_t pitch;

  T* operator[](int64_t line) const { return first + line * pitch; }
};

// Says which lines of the source, with which weights, make each line of the result.
struct Taps {
  // Whole-number arithmetic gives every machine the same pixels. Pillow has as many bits.
  static constexpr int kFractionBits = 22;

  std::vector<Range> sources;
  std::vector<int32_t> weights;  // One for each line of each range in turn.
};

// MixLines may read, and then ignores, this many levels after the end of a line.
inline constexpr int64_t kLineSlack = 64;

// Writes the weighted sums of lines that are `length` long, rounded and clamped to levels.
template <typename T>
void MixLines(const Taps& taps, Lines<T> in, int64_t length, Lines<T> out);

// Sets out[j][i] to in[i][j], for `count` lines of `in` that are `length` long.
template <typename T>
void TransposeLines(Lines<T> in, int64_t count, int64_t length, Lines<T> out);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_LINES_H_
