// Decodes PNG with libpng, which reports an error by a long jump. Its simplified interface does
// not, but applies gamma.

#include <png.h>

#include <bit>
#include <csetjmp>
#include <cstring>
#include <string>

#include "core/data/formats/image/codecs.h"
#include "core/data/formats/image/exif.h"

namespace lockstep {
namespace {

class PngDecoder {
 public:
  explicit PngDecoder(std::string_view file)
      : rest_(file),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, OnError, OnWarning)),
        info_(png_create_info_struct(png_)) {
    CHECK(info_ != nullptr);
    png_set_read_fn(png_, this, OnRead);
  }
  PngDecoder(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  absl::StatusOr<StoredImage> Decode(const ImageTransform& transform) {
    const std::string_view file = rest_;
    LS_TRY(Call([&] { png_read_info(png_, info_); }));
    LS_TRY_ASSIGN(PixelLease lease, AdmitImage(png_get_image_height(png_, info_),
                                               png_get_image_width(png_, info_), file));
    int passes = 0;
    LS_TRY(Call([&] {
      (transform.keeps_indices ? png_set_packing : png_set_expand)(png_);
      if (transform.cuts_to_8_bits) png_set_strip_16(png_);
      if (std::endian::native == std::endian::little) png_set_swap(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    }));
    LS_TRY_ASSIGN(Image image, png_get_bit_depth(png_, info_) == 16 ? ReadRows<uint16_t>(passes)
                                                                    : ReadRows<uint8_t>(passes));
    // The pixels have passed their checksum. The rest may hold the orientation, or be missing.
    Call([&] { png_read_end(png_, info_); }).IgnoreError();
    png_bytep exif = nullptr;
    png_uint_32 exif_bytes = 0;
    png_get_eXIf_1(png_, info_, &exif_bytes, &exif);
    return StoredImage{std::move(lease), std::move(image),
                       ReadOrientation({reinterpret_cast<char*>(exif), exif_bytes})};
  }

 private:
  template <typename T>
  absl::StatusOr<Image> ReadRows(int passes) {
    Raster<T> image(png_get_image_height(png_, info_), png_get_image_width(png_, info_),
                    png_get_channels(png_, info_));
    LS_TRY(Call([&] {
      for (int64_t i = 0; i < passes * image.height; ++i) {
        png_read_row(png_, reinterpret_cast<png_bytep>(image.at(i % image.height, 0)), nullptr);
      }
    }));
    return Image(std::move(image));
  }

  // `calls` may own nothing that has a destructor, because the long jump would skip it.
  template <typename Calls>
  absl::Status Call(const Calls& calls) {
    if (setjmp(png_jmpbuf(png_)) != 0) return DamagedImage("PNG", error_);
    calls();
    return absl::OkStatus();
  }

  [[noreturn]] static void OnError(png_structp png, const char* message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->error_ = message;
    png_longjmp(png, 1);
  }
  static void OnWarning(png_structp /*png*/, const char* /*message*/) {}
  static void OnRead(png_structp png, png_bytep out, size_t count) {
    std::string_view& rest = static_cast<PngDecoder*>(png_get_io_ptr(png))->rest_;
    if (rest.size() < count) png_error(png, "it is truncated");
    std::memcpy(out, rest.data(), count);
    rest.remove_prefix(count);
  }

  std::string_view rest_;
  std::string error_;
  png_structp png_;
  png_infop info_;
};

}  // namespace

absl::StatusOr<StoredImage> DecodePng(std::string_view file, const ImageTransform& transform) {
  return PngDecoder(file).Decode(transform);
}

}  // namespace lockstep
