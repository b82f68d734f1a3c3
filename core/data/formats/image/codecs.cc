#include "core/data/formats/image/codecs.h"

#include <algorithm>

#include "core/base/text.h"

namespace lockstep {

absl::Status DamagedImage(std::string_view format, std::string_view reason) {
  return Invalid("the ", format, " file is damaged (", reason, "); replace or remove it");
}

// Only a blank picture is packed tighter than kMostPixelsPerByte. It is believed up to a size that
// costs little memory.
absl::Status CheckImageSize(int64_t height, int64_t width, std::string_view file) {
  constexpr int64_t kMostPixelsPerByte = 10'000;
  constexpr int64_t kMostBlankPixels = 1 << 24;
  if (height > 0 && width > kMaxImagePixels / height) {
    return Invalid("the image has ", width, " by ", height, " pixels, over the limit of ",
                   FormatCount(kMaxImagePixels), "; scale it down");
  }
  if (height < 1 || width < 1 ||
      height * width > std::max(kMostBlankPixels, kMostPixelsPerByte * std::ssize(file))) {
    return DamagedImage("image", absl::StrCat("it claims ", width, " by ", height, " pixels in ",
                                              Plural(std::ssize(file), "byte")));
  }
  return absl::OkStatus();
}

absl::StatusOr<PixelLease> AdmitImage(int64_t height, int64_t width, std::string_view file) {
  LS_TRY(CheckImageSize(height, width, file));
  return PixelLease(height * width);
}

uint32_t NumberAt(std::string_view bytes, size_t at, size_t size, bool big_endian) {
  if (at + size > bytes.size()) return 0;
  uint32_t value = 0;
  for (size_t i = 0; i < size; ++i) {
    value = value << 8 | static_cast<uint8_t>(bytes[at + (big_endian ? i : size - 1 - i)]);
  }
  return value;
}

}  // namespace lockstep
