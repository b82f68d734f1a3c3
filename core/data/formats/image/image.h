#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_H_

#include <cstdint>
#include <memory>

namespace lockstep {

// Rows of pixels from the top, each of `channels` bytes.
struct Image {
  Image() = default;
  // Leaves the pixels uninitialized.
  Image(int64_t height, int64_t width, int64_t channels)
      : height(height),
        width(width),
        channels(channels),
        pixels(std::make_unique_for_overwrite<uint8_t[]>(height * width * channels)) {}

  uint8_t* at(int64_t y, int64_t x) const { return &pixels[(y * width + x) * channels]; }

  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::unique_ptr<uint8_t[]> pixels;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_IMAGE_H_
