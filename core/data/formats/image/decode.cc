#include "core/data/formats/image/decode.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "core/data/formats/image/codecs.h"
#include "core/data/formats/image/exif.h"
#include "core/data/formats/image/resize.h"

namespace lockstep {
namespace {

absl::StatusOr<StoredImage> DecodeStored(std::string_view file, const ImageTransform& transform,
                                         FindMargins find_margins) {
  if (file.empty()) return Invalid("the file is empty; replace or remove it");
  if (file.starts_with("\xFF\xD8")) return DecodeJpeg(file, find_margins);
  if (file.starts_with("\x89PNG")) return DecodePng(file, transform.cuts_to_8_bits);
  if (file.starts_with("RIFF")) return DecodeWebp(file);
  if (file.starts_with("II") || file.starts_with("MM")) return DecodeTiff(file);
  if (file.starts_with("BM")) return DecodeBmp(file);
  if (file.starts_with("GIF8") || file.find("ftyp") == 4) {
    return Invalid("this is ", file.starts_with("GIF8") ? "GIF" : "HEIC or AVIF",
                   ", which cannot be read; convert it to JPEG or PNG");
  }
  return Invalid("this is not a JPEG, PNG, WebP, TIFF or BMP file; replace or remove it");
}

// Takes away the image's alpha, and gives it the transform's channels.
template <typename T>
Raster<T> ConvertChannels(Raster<T> image, const ImageTransform& transform) {
  if (image.channels == transform.channels) return image;
  constexpr uint32_t kWhite = Raster<T>::kWhite;
  const bool blends = image.channels % 2 == 0 && transform.alpha != ImageTransform::Alpha::kDrop;
  const uint32_t background = transform.alpha == ImageTransform::Alpha::kOnWhite ? kWhite : 0;
  const int64_t step = image.channels >= 3 ? 1 : 0;
  Raster<T> converted(image.height, image.width, transform.channels);
  T* out = converted.pixels.get();
  for (int64_t i = 0; i < image.height * image.width; ++i) {
    const T* pixel = &image.pixels[i * image.channels];
    std::array<uint32_t, 3> rgb = {pixel[0], pixel[step], pixel[2 * step]};
    if (blends) {
      const uint32_t alpha = pixel[image.channels - 1];
      for (uint32_t& value : rgb) {
        value = (value * alpha + background * (kWhite - alpha) + kWhite / 2) / kWhite;
      }
    }
    if (transform.channels == 1) {
      *out++ = (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 32768) >> 16;  // ITU-R 601 luma.
    } else {
      out = std::ranges::copy(rgb, out).out;
    }
  }
  return converted;
}

// glibc gives a thread's free memory back to the system once that is twice the largest block that
// was ever freed. Each small image would then fault its buffers in anew, which can take as long as
// decoding it. Unlike mallopt, freeing a block leaves that limit free to rise further.
void KeepFreedBuffers() {
  [[maybe_unused]] static const bool kIsDone = [] {
    void* volatile block = std::malloc(2 << 20);
    std::free(block);
    return true;
  }();
}

absl::StatusOr<StoredImage> DecodeUpright(std::string_view file, const ImageTransform& transform,
                                          FindMargins find_margins) {
  KeepFreedBuffers();
  LS_TRY_ASSIGN(StoredImage stored, DecodeStored(file, transform, find_margins));
  std::visit([&](auto& raster) { raster = ConvertChannels(std::move(raster), transform); },
             stored.image);
  stored.image = TurnUpright(std::move(stored.image), std::exchange(stored.orientation, 1));
  return stored;
}

}  // namespace

absl::StatusOr<Image> DecodeImage(std::string_view file, const ImageTransform& transform) {
  const auto none = [](int64_t /*height*/, int64_t /*width*/) { return Margins(); };
  LS_TRY_ASSIGN(StoredImage whole, DecodeUpright(file, transform, none));
  return std::move(whole.image);
}

absl::StatusOr<Planes> DecodeAndTransform(std::string_view file, const ImageTransform& transform) {
  const auto unused = [&](int64_t height, int64_t width) {
    return UnusedMargins(height, width, transform);
  };
  LS_TRY_ASSIGN(const StoredImage middle, DecodeUpright(file, transform, unused));
  return ResizeAndCrop(middle.image, middle.left_out, transform);
}

}  // namespace lockstep
