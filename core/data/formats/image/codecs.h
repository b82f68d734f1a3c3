// The decoder of each file format, and what they share. Each refuses a file that lacks some of its
// pixels, and takes one whose pixels are whole.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CODECS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CODECS_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "core/base/status.h"
#include "core/data/formats/image/image.h"
#include "core/data/formats/image/pixel_lease.h"
#include "core/data/formats/image/transform.h"

namespace lockstep {

struct StoredImage {
  PixelLease lease;
  Image image;          // Its colours are not multiplied by its alpha.
  int orientation = 1;  // As in EXIF.
  Margins left_out;     // What `image` lacks, once it is upright.
};

// Says which margins of an upright image of this size need not be decoded.
using FindMargins = absl::FunctionRef<Margins(int64_t height, int64_t width)>;

absl::StatusOr<StoredImage> DecodeBmp(std::string_view file, const ImageTransform& transform);
absl::StatusOr<StoredImage> DecodeJpeg(std::string_view file, FindMargins find_margins);
absl::StatusOr<StoredImage> DecodePng(std::string_view file, const ImageTransform& transform);
absl::StatusOr<StoredImage> DecodeTiff(std::string_view file, const ImageTransform& transform);
absl::StatusOr<StoredImage> DecodeWebp(std::string_view file);

absl::Status DamagedImage(std::string_view format, std::string_view reason);

// Checks the size that a header claims, before memory is allocated for it.
absl::Status CheckImageSize(int64_t height, int64_t width, std::string_view file);
// Does that, and then waits until there is room for the image.
absl::StatusOr<PixelLease> AdmitImage(int64_t height, int64_t width, std::string_view file);

// Reads an unsigned number of `size` bytes. Returns 0 if it lies outside `bytes`.
uint32_t NumberAt(std::string_view bytes, size_t at, size_t size, bool big_endian = false);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_IMAGE_CODECS_H_
