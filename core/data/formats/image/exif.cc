#include "core/data/formats/image/exif.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "core/data/formats/image/codecs.h"

namespace lockstep {
namespace {

// x and y are the axes of the image as it is stored.
bool MirrorsX(int orientation) { return orientation == 2 || orientation == 3 || orientation >= 7; }
bool MirrorsY(int orientation) {
  return orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
}

template <typename T>
Raster<T> Turn(const Raster<T>& image, int orientation) {
  const bool swaps = SwapsAxes(orientation);
  const bool mirrors_x = MirrorsX(orientation);
  const bool mirrors_y = MirrorsY(orientation);
  Raster<T> upright(swaps ? image.width : image.height, swaps ? image.height : image.width,
                    image.channels);
  for (int64_t y = 0; y < image.height; ++y) {
    const int64_t new_y = mirrors_y ? image.height - 1 - y : y;
    for (int64_t x = 0; x < image.width; ++x) {
      const int64_t new_x = mirrors_x ? image.width - 1 - x : x;
      std::copy_n(image.at(y, x), image.channels,
                  swaps ? upright.at(new_x, new_y) : upright.at(new_y, new_x));
    }
  }
  return upright;
}

}  // namespace

// The data is a TIFF header, which leads to a count and then entries of tag, type, count and value.
int ReadOrientation(std::string_view exif) {
  constexpr size_t kOrientationTag = 0x0112;
  constexpr size_t kLongType = 4;
  constexpr size_t kEntryBytes = 12;
  absl::ConsumePrefix(&exif, kExifPrefix);
  if (!exif.starts_with("MM") && !exif.starts_with("II")) return 1;
  const auto number = [&](size_t at, size_t size) -> size_t {
    return NumberAt(exif, at, size, exif[0] == 'M');
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const size_t value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Image TurnUpright(Image image, int orientation) {
  if (orientation == 1) return image;
  return std::visit([&](const auto& raster) -> Image { return Turn(raster, orientation); }, image);
}

Margins MarginsAsStored(Margins upright, int orientation) {
  Margins stored = upright;
  if (SwapsAxes(orientation)) stored = {upright.left, upright.right, upright.top, upright.bottom};
  if (MirrorsY(orientation)) std::swap(stored.top, stored.bottom);
  if (MirrorsX(orientation)) std::swap(stored.left, stored.right);
  return stored;
}

}  // namespace lockstep
