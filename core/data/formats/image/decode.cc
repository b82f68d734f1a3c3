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
  if (file.starts_with("\x89PNG")) return DecodePng(file, transform);
  if (file.starts_with("RIFF")) return DecodeWebp(file);
  if (file.starts_with("II") || file.starts_with("MM")) return DecodeTiff(file, transform);
  if (file.starts_with("BM")) return DecodeBmp(file, transform);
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

Margins NoMargins(int64_t /*height*/, int64_t /*width*/) { return {}; }

// Returns the height and the width that the image has with the margins that it lacks.
std::pair<int64_t, int64_t> WholeSize(const StoredImage& stored) {
  auto [height, width] = std::visit(
      [](const auto& raster) { return std::pair(raster.height, raster.width); }, stored.image);
  if (SwapsAxes(stored.orientation)) std::swap(height, width);
  const Margins& margins = stored.left_out;
  return {margins.top + height + margins.bottom, margins.left + width + margins.right};
}

// A BMP file has no tag. Its orientation only says which row comes first.
int TaggedOrientation(std::string_view file, const StoredImage& stored) {
  return file.starts_with("BM") ? 1 : stored.orientation;
}

template <typename T>
absl::StatusOr<Raster<uint16_t>> TakeClasses(const Raster<T>& image) {
  Raster<uint16_t> classes(image.height, image.width, 1);
  for (int64_t i = 0; i < image.height * image.width; ++i) {
    const T* pixel = &image.pixels[i * image.channels];
    const bool has_colour = image.channels >= 3 && (pixel[0] != pixel[1] || pixel[0] != pixel[2]);
    if (has_colour || (image.channels % 2 == 0 && pixel[image.channels - 1] != image.kWhite)) {
      return Invalid("the pixel at x ", i % image.width, ", y ", i / image.width,
                     has_colour ? " has a colour" : " is transparent",
                     ", which names no class; save the mask as a grey or palette PNG file whose ",
                     "values are the classes' numbers");
    }
    classes.pixels[i] = pixel[0];
  }
  return classes;
}

}  // namespace

absl::StatusOr<Image> DecodeImage(std::string_view file, const ImageTransform& transform) {
  LS_TRY_ASSIGN(StoredImage whole, DecodeUpright(file, transform, NoMargins));
  return std::move(whole.image);
}

absl::StatusOr<Planes> DecodeAndTransform(std::string_view file, const ImageTransform& transform) {
  const auto unused = [&](int64_t height, int64_t width) {
    return UnusedMargins(height, width, transform);
  };
  LS_TRY_ASSIGN(const StoredImage middle, DecodeUpright(file, transform, unused));
  return ResizeAndCrop(middle.image, middle.left_out, transform);
}

absl::StatusOr<Planes> DecodeAndCrop(std::string_view file, ChooseBox choose,
                                     const ImageTransform& transform) {
  const auto outside = [&](int64_t height, int64_t width) {
    return MarginsAround(choose(height, width), height, width);
  };
  LS_TRY_ASSIGN(const StoredImage part, DecodeUpright(file, transform, outside));
  return CropAndResize(part.image, part.left_out, std::apply(choose, WholeSize(part)), transform);
}

absl::StatusOr<ImageFrame> ReadImageFrame(std::string_view file) {
  const auto all_but_a_pixel = [](int64_t height, int64_t width) {
    return MarginsAround({{0, 1}, {0, 1}}, height, width);
  };
  LS_TRY_ASSIGN(const StoredImage corner, DecodeStored(file, {}, all_but_a_pixel));
  const auto [height, width] = WholeSize(corner);
  return ImageFrame{height, width, TaggedOrientation(file, corner)};
}

absl::StatusOr<Mask> DecodeMask(std::string_view file) {
  if (file.starts_with("\xFF\xD8") || file.starts_with("RIFF")) {
    return Invalid("a mask cannot be JPEG or WebP, which blur the classes' numbers; round its ",
                   "values to those, and save it as PNG");
  }
  KeepFreedBuffers();
  LS_TRY_ASSIGN(StoredImage stored, DecodeStored(file, {.keeps_indices = true}, NoMargins));
  const Image upright = TurnUpright(std::move(stored.image), stored.orientation);
  LS_TRY_ASSIGN(Raster<uint16_t> classes,
                std::visit([](const auto& raster) { return TakeClasses(raster); }, upright));
  return Mask{std::move(classes), TaggedOrientation(file, stored)};
}

}  // namespace lockstep
