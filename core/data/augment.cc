#include "core/data/augment.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "core/base/random.h"
#include "core/data/sampler.h"

namespace lockstep {
namespace {

// values[i] becomes values[i + offset], or `fill` where that is outside.
template <typename T>
void Shift(std::span<T> values, int64_t offset, T fill) {
  if (offset > 0) {
    std::fill(std::shift_left(values.begin(), values.end(), offset), values.end(), fill);
  } else if (offset < 0) {
    std::fill(values.begin(), std::shift_right(values.begin(), values.end(), -offset), fill);
  }
}

void Mirror(std::span<float> row) { std::ranges::reverse(row); }

// Swaps eight bytes at a time.
void Mirror(std::span<uint8_t> row) {
  constexpr size_t kWord = sizeof(uint64_t);
  for (; row.size() >= 2 * kWord; row = row.subspan(kWord, row.size() - 2 * kWord)) {
    uint64_t left = 0;
    uint64_t right = 0;
    std::memcpy(&left, row.data(), kWord);
    std::memcpy(&right, row.last(kWord).data(), kWord);
    left = __builtin_bswap64(left);
    right = __builtin_bswap64(right);
    std::memcpy(row.data(), &right, kWord);
    std::memcpy(row.last(kWord).data(), &left, kWord);
  }
  std::ranges::reverse(row);
}

// `black` has one value, or one per channel.
template <typename T>
void CropAndFlip(const Dataset& dataset, const DrawPosition& position,
                 std::span<const double> black, T* image) {
  const uint64_t key = Derive(Derive(KeyFor(position.seed, DataDraw::kAugmentation), position.step),
                              position.first_sample);
  const int64_t padding = dataset.augmentation->crop_padding;
  const int64_t down = static_cast<int64_t>(Derive(key, 0) % (2 * padding + 1)) - padding;
  const int64_t right = static_cast<int64_t>(Derive(key, 1) % (2 * padding + 1)) - padding;
  const bool flips = dataset.augmentation->flip && Derive(key, 2) % 2 == 1;

  const Shape& shape = dataset.inputs->shape();
  const int64_t height = shape[2];
  const int64_t width = shape[3];
  for (int64_t channel = 0; channel < shape[1]; ++channel) {
    const auto padding_value = static_cast<T>(black[channel % black.size()]);
    const std::span plane(image + channel * height * width, height * width);
    Shift(plane, down * width, padding_value);
    for (int64_t y = 0; y < height; ++y) {
      const std::span row = plane.subspan(y * width, width);
      Shift(row, right, padding_value);
      if (flips) Mirror(row);
    }
  }
}

}  // namespace

void Augment(const Dataset& dataset, const DrawPosition& position, float* image) {
  CropAndFlip(dataset, position, dataset.padding_value, image);
}

void Augment(const Dataset& dataset, const DrawPosition& position, uint8_t* image) {
  CropAndFlip(dataset, position, std::array{0.0}, image);
}

}  // namespace lockstep
