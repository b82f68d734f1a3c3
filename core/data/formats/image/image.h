#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_H_

#include <cstdint>
#include <limits>
#include <memory>
#include <variant>
#include <vector>

namespace lockstep {

// Rows of pixels from the top, each of `channels` values: grey or RGB, and perhaps then alpha.
template <typename T>
struct Raster {
  static constexpr int64_t kWhite = std::numeric_limits<T>::max();

  Raster() = default;
  // Leaves the pixels uninitialized.
  Raster(int64_t height, int64_t width, int64_t channels)
      : height(height),
        width(width),
        channels(channels),
        pixels(std::make_unique_for_overwrite<T[]>(height * width * channels)) {}

  T* at(int64_t y, int64_t x) const { return &pixels[(y * width + x) * channels]; }

  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::unique_ptr<T[]> pixels;
};

// An image keeps the depth of its file, so that no level is lost.
using Image = std::variant<Raster<uint8_t>, Raster<uint16_t>>;

// The levels of an image, channel by channel.
using Planes = std::variant<std::vector<uint8_t>, std::vector<uint16_t>>;

// The numbers of rows and columns around a part of an image.
struct Margins {
  int64_t top = 0;
  int64_t bottom = 0;
  int64_t left = 0;
  int64_t right = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_H_
