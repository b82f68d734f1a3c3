// Decodes JPEG and PNG files with libjpeg-turbo and libpng.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_

#include "core/base/status.h"
#include "core/data/data_spec.h"
#include "core/data/formats/image/image.h"

namespace lockstep {

inline constexpr size_t kMaxImageFileBytes = 1 << 30;
inline constexpr int64_t kMaxImagePixels = 250'000'000;

// The bytes decide the format, whatever the file is called. The image is upright and has the
// options' channels. Colour profiles and gamma are not applied.
absl::StatusOr<Image> DecodeImage(std::string_view file, const ImageOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_DECODE_H_
