// Decodes JPEG, PNG, WebP, TIFF and BMP files.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_

#include <string_view>

#include "core/base/status.h"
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

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_
