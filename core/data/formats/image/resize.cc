#include "core/data/formats/image/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

namespace lockstep {
namespace {

// Whole-number arithmetic gives every machine the same pixels. With this many bits, and a rounding
// after each direction, the pixels equal Pillow's whenever it too scales the width first.
constexpr int kFractionBits = 22;
constexpr int32_t kHalf = 1 << (kFractionBits - 1);

uint8_t ToByte(int32_t sum) { return std::min((sum + kHalf) >> kFractionBits, 255); }

// The run of source pixels that make one pixel of the result, along one axis.
struct Taps {
  int64_t first;
  std::vector<int32_t> weights;

  int64_t end() const { return first + std::ssize(weights); }
};

// Finds the taps of the middle `kept` of `scaled` pixels. The filter is a triangle, which widens
// when the image shrinks.
std::vector<Taps> FindTaps(int64_t source, int64_t scaled, int64_t kept) {
  const double step = static_cast<double>(source) / scaled;
  const double radius = std::max(step, 1.0);
  const double skipped = std::nearbyint((scaled - kept) / 2.0);
  std::vector<Taps> all(kept);
  std::vector<double> heights;
  for (int64_t i = 0; i < kept; ++i) {
    const double centre = (skipped + i + 0.5) * step;
    all[i].first = std::max<int64_t>(0, std::llround(centre - radius));
    heights.resize(std::min<int64_t>(source, std::llround(centre + radius)) - all[i].first);
    for (int64_t k = 0; k < std::ssize(heights); ++k) {
      heights[k] = std::max(0.0, 1 - std::abs(all[i].first + k + 0.5 - centre) / radius);
    }
    const double total = std::accumulate(heights.begin(), heights.end(), 0.0);
    all[i].weights.resize(heights.size());
    std::ranges::transform(heights, all[i].weights.begin(), [&](double height) {
      return std::lround(height / total * (1 << kFractionBits));
    });
  }
  return all;
}

template <int kChannels>
void ResizeRow(const uint8_t* row, const std::vector<Taps>& across, uint8_t* out) {
  for (const Taps& taps : across) {
    std::array<int32_t, kChannels> sums{};
    const uint8_t* in = row + taps.first * kChannels;
    for (const int32_t weight : taps.weights) {
#pragma GCC unroll 3
      for (int c = 0; c < kChannels; ++c) sums[c] += weight * *in++;
    }
    out = std::ranges::transform(sums, out, ToByte).out;
  }
}

// Adds in runs of a fixed length, because the compiler does not vectorize a loop of unknown length.
void AddRow(const uint8_t* __restrict row, int32_t weight, int32_t* __restrict sums,
            int64_t count) {
  constexpr int64_t kRun = 16;
  int64_t i = 0;
  for (; i + kRun <= count; i += kRun) {
    for (int64_t k = 0; k < kRun; ++k) sums[i + k] += weight * row[i + k];
  }
  for (; i < count; ++i) sums[i] += weight * row[i];
}

}  // namespace

Image ResizeAndCrop(const Image& image, int64_t height, int64_t width) {
  const std::vector<Taps> down =
      FindTaps(image.height, std::max(height, image.height * width / image.width), height);
  const std::vector<Taps> across =
      FindTaps(image.width, std::max(width, image.width * height / image.height), width);

  const int64_t top = down.front().first;
  const Image narrow(down.back().end() - top, width, image.channels);
  for (int64_t y = 0; y < narrow.height; ++y) {
    (image.channels == 1 ? ResizeRow<1> : ResizeRow<3>)(image.at(top + y, 0), across,
                                                        narrow.at(y, 0));
  }
  Image result(height, width, image.channels);
  std::vector<int32_t> sums(width * image.channels);
  for (int64_t y = 0; y < height; ++y) {
    std::ranges::fill(sums, 0);
    int64_t row = down[y].first - top;
    for (const int32_t weight : down[y].weights) {
      AddRow(narrow.at(row++, 0), weight, sums.data(), std::ssize(sums));
    }
    std::ranges::transform(sums, result.at(y, 0), ToByte);
  }
  return result;
}

}  // namespace lockstep
