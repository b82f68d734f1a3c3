#include "core/data/formats/image/decode.h"

#include <png.h>
#include <turbojpeg.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "core/base/text.h"
#include "core/data/formats/image/exif.h"

namespace lockstep {
namespace {

using Rgb = std::array<uint8_t, 3>;

struct Decoded {
  Image image;  // RGB.
  int orientation = 1;
};

absl::Status Damaged(std::string_view format, std::string_view reason) {
  return Invalid("the ", format, " file is damaged (", reason, "); replace or remove it");
}

// Checks the size that a header claims, before memory is allocated for it. Neither format packs a
// real picture tighter than kMostPixelsPerByte.
absl::Status CheckSize(int64_t height, int64_t width, std::string_view file) {
  constexpr int64_t kMostPixelsPerByte = 10'000;
  if (height * width > kMaxImagePixels) {
    return Invalid("the image has ", width, " by ", height, " pixels, over the limit of ",
                   FormatCount(kMaxImagePixels), "; scale it down");
  }
  if (height < 1 || width < 1 || height * width > kMostPixelsPerByte * std::ssize(file)) {
    return Damaged("image", absl::StrCat("it claims ", width, " by ", height, " pixels in ",
                                         Plural(std::ssize(file), "byte")));
  }
  return absl::OkStatus();
}

// Turns each pixel into a smaller one, in place. `convert` gives an array of bytes.
template <typename Convert>
void Narrow(Image& image, const Convert& convert) {
  uint8_t* out = image.pixels.get();
  for (int64_t i = 0; i < image.height * image.width; ++i) {
    out = std::ranges::copy(convert(&image.pixels[i * image.channels]), out).out;
  }
  image.channels = (out - image.pixels.get()) / (image.height * image.width);
}

// Lays a pixel of four bytes over a shade of grey, with the last byte as its weight.
Rgb Blend(const uint8_t* pixel, int grey) {
  Rgb blended;
  for (int c = 0; c < 3; ++c)
    blended[c] = (pixel[c] * pixel[3] + grey * (255 - pixel[3]) + 127) / 255;
  return blended;
}

// ITU-R 601 luma.
std::array<uint8_t, 1> ToGrey(const uint8_t* rgb) {
  return {static_cast<uint8_t>((rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 32768) >> 16)};
}

// Whether the decoder only warns of a slip that many cameras and editors make, and that leaves the
// pixels whole. The decoder keeps only its first warning, which could hide that the file is
// truncated, so the file must also have its end marker.
bool IsHarmless(tjhandle decoder, std::string_view file) {
  if (tj3GetErrorCode(decoder) != TJERR_WARNING) return false;
  const size_t end_of_image = file.rfind("\xFF\xD9");
  if (end_of_image == std::string_view::npos || end_of_image < file.rfind("\xFF\xDA")) return false;
  return std::ranges::any_of(
      std::array{"extraneous bytes", "JFIF revision", "Invalid SOS", "Adobe color", "ICC marker"},
      [&](const char* slip) { return absl::StrContains(tj3GetErrorStr(decoder), slip); });
}

absl::StatusOr<Decoded> DecodeJpeg(std::string_view file) {
  constexpr int kMaxScans = 500;
  tjhandle decoder = tj3Init(TJINIT_DECOMPRESS);
  CHECK(decoder != nullptr);
  const absl::Cleanup destroy = [&] { tj3Destroy(decoder); };
  const auto check = [&](int result) {
    return result == 0 || IsHarmless(decoder, file) ? absl::OkStatus()
                                                    : Damaged("JPEG", tj3GetErrorStr(decoder));
  };
  const auto* bytes = reinterpret_cast<const uint8_t*>(file.data());
  tj3Set(decoder, TJPARAM_SCANLIMIT, kMaxScans);
  LS_TRY(check(tj3DecompressHeader(decoder, bytes, file.size())));
  const int height = tj3Get(decoder, TJPARAM_JPEGHEIGHT);
  const int width = tj3Get(decoder, TJPARAM_JPEGWIDTH);
  LS_TRY(CheckSize(height, width, file));
  if (const int bits = tj3Get(decoder, TJPARAM_PRECISION); bits != 8) {
    return Invalid("the JPEG file has ", bits, " bits a value; save it with 8, or as PNG");
  }
  const int space = tj3Get(decoder, TJPARAM_COLORSPACE);
  const bool is_cmyk = space == TJCS_CMYK || space == TJCS_YCCK;
  Image image(height, width, is_cmyk ? 4 : 3);
  LS_TRY(check(tj3Decompress8(decoder, bytes, file.size(), image.pixels.get(), /*pitch=*/0,
                              is_cmyk ? TJPF_CMYK : TJPF_RGB)));
  // Inks are stored inverted, so black dims the other three as an alpha would.
  if (is_cmyk) Narrow(image, [](const uint8_t* pixel) { return Blend(pixel, 0); });
  return Decoded{std::move(image), ReadOrientation(FindExifInJpeg(file))};
}

// libpng reports an error by a long jump. Its simplified interface does not, but applies gamma.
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

  absl::StatusOr<Decoded> Decode(ImageOptions::Alpha alpha) {
    const std::string_view file = rest_;
    LS_TRY(Call([&] { png_read_info(png_, info_); }));
    const int64_t height = png_get_image_height(png_, info_);
    const int64_t width = png_get_image_width(png_, info_);
    LS_TRY(CheckSize(height, width, file));
    int passes = 0;
    LS_TRY(Call([&] {
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_gray_to_rgb(png_);
      if (alpha == ImageOptions::Alpha::kDrop) png_set_strip_alpha(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    }));
    Image image(height, width, png_get_channels(png_, info_));
    LS_TRY(Call([&] {
      for (int64_t i = 0; i < passes * height; ++i)
        png_read_row(png_, image.at(i % height, 0), nullptr);
      png_read_end(png_, info_);
    }));
    const int background = alpha == ImageOptions::Alpha::kOnWhite ? 255 : 0;
    if (image.channels == 4) {
      Narrow(image, [&](const uint8_t* pixel) { return Blend(pixel, background); });
    }
    png_bytep exif = nullptr;
    png_uint_32 exif_bytes = 0;
    png_get_eXIf_1(png_, info_, &exif_bytes, &exif);
    return Decoded{std::move(image), ReadOrientation({reinterpret_cast<char*>(exif), exif_bytes})};
  }

 private:
  // `calls` may own nothing that has a destructor, because the long jump would skip it.
  template <typename Calls>
  absl::Status Call(const Calls& calls) {
    if (setjmp(png_jmpbuf(png_)) != 0) return Damaged("PNG", error_);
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

absl::Status NotAnImage(std::string_view file) {
  if (file.empty()) return Invalid("the file is empty; replace or remove it");
  const char* kind = file.starts_with("RIFF")                       ? "WebP"
                     : file.starts_with("GIF8")                     ? "GIF"
                     : file.starts_with("BM")                       ? "BMP"
                     : absl::StrContains(file.substr(0, 8), "ftyp") ? "HEIC or AVIF"
                                                                    : nullptr;
  if (kind == nullptr) return Invalid("this is not a JPEG or PNG file; replace or remove it");
  return Invalid("despite its name this is ", kind, "; convert it to JPEG or PNG");
}

}  // namespace

absl::StatusOr<Image> DecodeImage(std::string_view file, const ImageOptions& options) {
  const bool is_jpeg = file.starts_with("\xFF\xD8");
  if (!is_jpeg && !file.starts_with("\x89PNG")) return NotAnImage(file);
  LS_TRY_ASSIGN(Decoded decoded,
                is_jpeg ? DecodeJpeg(file) : PngDecoder(file).Decode(options.alpha));
  if (options.channels == 1) Narrow(decoded.image, ToGrey);
  return TurnUpright(std::move(decoded.image), decoded.orientation);
}

}  // namespace lockstep
