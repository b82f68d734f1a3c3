// The decoder of each file format, and what they share. Each refuses a file that lacks some of its
// pixels, and takes one whose pixels are whole.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CODECS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CODECS_H_

#include <string_view>

#include "core/base/status.h"
#include "core/data/formats/image/image.h"

namespace lockstep {

inline constexpr int64_t kMaxImagePixels = 250'000'000;

struct StoredImage {
  Image image;          // Its colours are not multiplied by its alpha.
  int orientation = 1;  // As in EXIF.
};

absl::StatusOr<StoredImage> DecodeBmp(std::string_view file);
absl::StatusOr<StoredImage> DecodeJpeg(std::string_view file);
absl::StatusOr<StoredImage> DecodePng(std::string_view file, bool cuts_to_8_bits);
absl::StatusOr<StoredImage> DecodeTiff(std::string_view file);
absl::StatusOr<StoredImage> DecodeWebp(std::string_view file);

absl::Status DamagedImage(std::string_view format, std::string_view reason);

// Checks the size that a header claims, before memory is allocated for it.
absl::Status CheckImageSize(int64_t height, int64_t width, std::string_view file);

// Reads an unsigned number of `size` bytes. Returns 0 if it lies outside `bytes`.
uint32_t NumberAt(std::string_view bytes, size_t at, size_t size, bool big_endian = false);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CODECS_H_
