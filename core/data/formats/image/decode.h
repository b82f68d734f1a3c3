// Decodes JPEG, PNG, WebP, TIFF and BMP files.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_

#include <string_view>

#include "core/base/status.h"
#include "core/data/dataset.h"
#include "core/data/formats/image/image.h"
#include "core/data/formats/image/transform.h"

namespace lockstep {

inline constexpr size_t kMaxImageFileBytes = 1 << 30;

// The bytes decide the format, whatever the file is called. The image is upright and has the
// transform's channels, but its own size. Colour profiles and gamma are not applied.
absl::StatusOr<Image> DecodeImage(std::string_view file, const ImageTransform& transform);

// Gives what ResizeAndCrop makes of that image. It may skip the parts of the file that the crop
// does not need, and so miss damage there.
absl::StatusOr<Planes> DecodeAndTransform(std::string_view file, const ImageTransform& transform);

// Likewise for CropAndResize, with the box that `choose` picks of the upright image.
absl::StatusOr<Planes> DecodeAndCrop(std::string_view file, ChooseBox choose,
                                     const ImageTransform& transform);

struct ImageFrame {
  int64_t height;  // The size is that of the upright image.
  int64_t width;
  int orientation;  // What the file's EXIF tag says, or 1.
};
absl::StatusOr<ImageFrame> ReadImageFrame(std::string_view file);

struct Mask {
  Raster<uint16_t> classes;  // Upright, with one channel.
  int orientation;           // As in ImageFrame.
};
// Gives each pixel's palette index or grey level. Colours, and formats that blur, are refused.
absl::StatusOr<Mask> DecodeMask(std::string_view file);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_
