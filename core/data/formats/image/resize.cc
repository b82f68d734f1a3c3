#include "core/data/formats/image/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {
namespace {

// Whole-number arithmetic gives every machine the same pixels. With this many bits, and a rounding
// after each direction, the pixels equal Pillow's whenever it too scales the width first.
constexpr int kFractionBits = 22;
constexpr int32_t kHalf = 1 << (kFractionBits - 1);

template <typename T>
using WeightedSum = std::conditional_t<sizeof(T) == 1, int32_t, int64_t>;

template <typename T>
T ToLevel(WeightedSum<T> sum) {
  return std::clamp<WeightedSum<T>>((sum + kHalf) >> kFractionBits, 0, Raster<T>::kWhite);
}

double Triangle(double distance) { return std::max(0.0, 1 - distance); }

// Keys' cubic, with a = -0.5.
double Cubic(double distance) {
  if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
  return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * -0.5 : 0;
}

// The run of source pixels that make one pixel of the result, along one axis.
struct Taps {
  int64_t first;
  std::vector<int32_t> weights;

  int64_t end() const { return first + std::ssize(weights); }
};

// Finds the taps of the middle `kept` of `scaled` pixels. The filter widens when the image shrinks.
std::vector<Taps> FindTaps(int64_t source, int64_t scaled, int64_t kept,
                           const ImageTransform& transform) {
  const bool is_bicubic = transform.is_bicubic;
  const double step = static_cast<double>(source) / scaled;
  const double unit = std::max(step, 1.0);
  const double radius = is_bicubic ? 2 * unit : unit;
  const double margin = (scaled - kept) / 2.0;
  const double skipped = transform.rounds_down ? std::floor(margin) : std::nearbyint(margin);
  std::vector<Taps> all(kept);
  std::vector<double> heights;
  for (int64_t i = 0; i < kept; ++i) {
    const double centre = (skipped + i + 0.5) * step;
    all[i].first = std::max<int64_t>(0, std::llround(centre - radius));
    heights.resize(std::min<int64_t>(source, std::llround(centre + radius)) - all[i].first);
    for (int64_t k = 0; k < std::ssize(heights); ++k) {
      heights[k] =
          (is_bicubic ? Cubic : Triangle)(std::abs(all[i].first + k + 0.5 - centre) / unit);
    }
    const double total = std::accumulate(heights.begin(), heights.end(), 0.0);
    all[i].weights.resize(heights.size());
    std::ranges::transform(heights, all[i].weights.begin(), [&](double height) {
      return std::lround(height / total * (1 << kFractionBits));
    });
  }
  return all;
}

template <typename T, int kChannels>
void ResizeRow(const T* row, const std::vector<Taps>& across, T* out) {
  for (const Taps& taps : across) {
    std::array<WeightedSum<T>, kChannels> sums{};
    const T* in = row + taps.first * kChannels;
    for (const WeightedSum<T> weight : taps.weights) {
#pragma GCC unroll 3
      for (int c = 0; c < kChannels; ++c) sums[c] += weight * *in++;
    }
    out = std::ranges::transform(sums, out, ToLevel<T>).out;
  }
}

// Adds in runs of a fixed length, because the compiler does not vectorize a loop of unknown length.
template <typename T>
void AddRow(const T* __restrict row, WeightedSum<T> weight, WeightedSum<T>* __restrict sums,
            int64_t count) {
  constexpr int64_t kRun = 16;
  int64_t i = 0;
  for (; i + kRun <= count; i += kRun) {
    for (int64_t k = 0; k < kRun; ++k) sums[i + k] += weight * row[i + k];
  }
  for (; i < count; ++i) sums[i] += weight * row[i];
}

// Returns the height and width that an image is scaled to, before it is cropped.
std::pair<int64_t, int64_t> ScaledSize(int64_t height, int64_t width,
                                       const ImageTransform& transform) {
  const auto least_height = static_cast<int64_t>(transform.height / transform.crop_pct.value_or(1));
  const auto least_width = static_cast<int64_t>(transform.width / transform.crop_pct.value_or(1));
  if (transform.squashes) return {least_height, least_width};
  if (!transform.crop_pct || least_height == least_width) {
    return {std::max(least_height, height * least_width / width),
            std::max(least_width, width * least_height / height)};
  }
  // timm rounds to the nearest pixel when the size is not square.
  const double ratio = std::min(static_cast<double>(height) / least_height,
                                static_cast<double>(width) / least_width);
  return {std::llrint(height / ratio), std::llrint(width / ratio)};
}

template <typename T>
Raster<T> Resample(const Raster<T>& image, const ImageTransform& transform) {
  const int64_t height = transform.height;
  const int64_t width = transform.width;
  const auto [scaled_height, scaled_width] = ScaledSize(image.height, image.width, transform);
  const std::vector<Taps> down = FindTaps(image.height, scaled_height, height, transform);
  const std::vector<Taps> across = FindTaps(image.width, scaled_width, width, transform);

  const int64_t top = down.front().first;
  const Raster<T> narrow(down.back().end() - top, width, image.channels);
  for (int64_t y = 0; y < narrow.height; ++y) {
    (image.channels == 1 ? ResizeRow<T, 1> : ResizeRow<T, 3>)(image.at(top + y, 0), across,
                                                              narrow.at(y, 0));
  }
  Raster<T> result(height, width, image.channels);
  std::vector<WeightedSum<T>> sums(width * image.channels);
  for (int64_t y = 0; y < height; ++y) {
    std::ranges::fill(sums, 0);
    int64_t row = down[y].first - top;
    for (const int32_t weight : down[y].weights) {
      AddRow(narrow.at(row++, 0), weight, sums.data(), std::ssize(sums));
    }
    std::ranges::transform(sums, result.at(y, 0), ToLevel<T>);
  }
  return result;
}

}  // namespace

Image ResizeAndCrop(const Image& image, const ImageTransform& transform) {
  return std::visit([&](const auto& raster) -> Image { return Resample(raster, transform); },
                    image);
}

}  // namespace lockstep
