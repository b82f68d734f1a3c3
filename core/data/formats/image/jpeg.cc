// Decodes JPEG with libjpeg-turbo. Its libjpeg interface reports every warning, while TurboJPEG
// keeps only the first, so that a harmless one could hide damage.

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <string>

// clang-format off
#include <jpeglib.h>  // It needs <cstdio>.
#include <jerror.h>
// clang-format on

#include "core/data/formats/image/codecs.h"
#include "core/data/formats/image/exif.h"

namespace lockstep {
namespace {

// Inks are stored inverted, so black dims the other three as an alpha would.
void InksToRgb(Raster<uint8_t>& image) {
  uint8_t* out = image.pixels.get();
  for (int64_t i = 0; i < image.height * image.width; ++i) {
    const uint8_t* inks = &image.pixels[4 * i];
    const int light = inks[3];
    for (int c = 0; c < 3; ++c) *out++ = (inks[c] * light + 127) / 255;
  }
  image.channels = 3;
}

class JpegDecoder {
 public:
  JpegDecoder() {
    jpeg_.client_data = this;
    jpeg_.err = jpeg_std_error(&errors_);
    errors_.error_exit = OnError;
    errors_.emit_message = OnMessage;
  }
  JpegDecoder(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg_); }

  // Stops at the last row of pixels that is wanted. What follows it, such as a motion photo's
  // video, is not read.
  absl::StatusOr<StoredImage> Decode(std::string_view file, FindMargins find_margins) {
    LS_TRY(Call([&] {
      jpeg_create_decompress(&jpeg_);
      jpeg_.progress = &progress_;
      jpeg_mem_src(&jpeg_, reinterpret_cast<const uint8_t*>(file.data()), file.size());
      jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, /*length_limit=*/0xFFFF);
      jpeg_read_header(&jpeg_, /*require_image=*/TRUE);
    }));
    LS_TRY_ASSIGN(PixelLease lease, AdmitImage(jpeg_.image_height, jpeg_.image_width, file));
    if (const int bits = jpeg_.data_precision; bits != 8) {
      return Invalid("the JPEG file has ", bits, " bits a value; save it with 8, or as PNG");
    }
    if (jpeg_.out_color_space == JCS_UNKNOWN) {
      return DamagedImage("JPEG", "it is neither grey, colour nor CMYK");
    }
    LS_TRY(Call([&] { jpeg_start_decompress(&jpeg_); }));
    const int orientation = ReadOrientation(FindExif());
    const bool swaps = SwapsAxes(orientation);
    Margins left_out;
    // A file of several scans has been read by now, and its blocks may be smoothed with their
    // neighbours.
    if (jpeg_has_multiple_scans(&jpeg_) == FALSE) {
      left_out = swaps ? find_margins(jpeg_.output_width, jpeg_.output_height)
                       : find_margins(jpeg_.output_height, jpeg_.output_width);
    }
    LS_TRY_ASSIGN(Raster<uint8_t> image, ReadPart(MarginsAsStored(left_out, orientation)));
    if (jpeg_.out_color_space == JCS_CMYK) InksToRgb(image);
    return StoredImage{std::move(lease), std::move(image), orientation, left_out};
  }

 private:
  // The pixels are those that the whole image has there.
  absl::StatusOr<Raster<uint8_t>> ReadPart(Margins margins) {
    // Subsampled colours are interpolated, so the pixels this near to a cut would differ.
    constexpr int64_t kReachOfCut = 4;
    Raster<uint8_t> image(jpeg_.output_height - margins.top - margins.bottom,
                          jpeg_.output_width - margins.left - margins.right,
                          jpeg_.output_components);
    const Raster<uint8_t> row(1, jpeg_.output_width, image.channels);
    LS_TRY(Call([&] {
      JDIMENSION left = std::max<int64_t>(margins.left - kReachOfCut, 0);
      JDIMENSION width =
          jpeg_.output_width - left - std::max<int64_t>(margins.right - kReachOfCut, 0);
      if (width < jpeg_.output_width)
        jpeg_crop_scanline(&jpeg_, &left, &width);  // It moves `left` to a block's edge.
      if (margins.top > 0) jpeg_skip_scanlines(&jpeg_, margins.top);
      for (int64_t y = 0; y < image.height; ++y) {
        uint8_t* start = row.at(0, 0);
        jpeg_read_scanlines(&jpeg_, &start, 1);
        std::copy_n(row.at(0, margins.left - left), image.width * image.channels, image.at(y, 0));
      }
    }));
    return image;
  }

  std::string_view FindExif() const {
    for (const auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view body(reinterpret_cast<char*>(marker->data), marker->data_length);
      if (body.starts_with(kExifPrefix)) return body;
    }
    return {};
  }

  // `calls` may own nothing that has a destructor, because the long jump would skip it.
  template <typename Calls>
  absl::Status Call(const Calls& calls) {
    if (setjmp(on_error_) != 0) return DamagedImage("JPEG", error_);
    calls();
    return absl::OkStatus();
  }

  [[noreturn]] static void Fail(j_common_ptr jpeg, const char* message) {
    auto* self = static_cast<JpegDecoder*>(jpeg->client_data);
    self->error_ = message;
    std::longjmp(self->on_error_, 1);
  }

  [[noreturn]] static void OnError(j_common_ptr jpeg) {
    std::array<char, JMSG_LENGTH_MAX> message;
    jpeg->err->format_message(jpeg, message.data());
    Fail(jpeg, message.data());
  }

  // Many cameras and editors make these slips, which leave the pixels whole. After any other
  // warning, the library would make pixels up.
  static void OnMessage(j_common_ptr jpeg, int level) {
    constexpr std::array<int, 5> kHarmless = {JWRN_ADOBE_XFORM, JWRN_BOGUS_ICC,
                                              JWRN_EXTRANEOUS_DATA, JWRN_JFIF_MAJOR,
                                              JWRN_NOT_SEQUENTIAL};
    const bool is_warning = level < 0;
    if (is_warning && std::ranges::count(kHarmless, jpeg->err->msg_code) == 0) OnError(jpeg);
  }

  // Each scan costs a pass over the image, however few bytes it has.
  static void OnProgress(j_common_ptr jpeg) {
    constexpr int kMaxScans = 500;
    if (static_cast<JpegDecoder*>(jpeg->client_data)->jpeg_.input_scan_number > kMaxScans) {
      Fail(jpeg, "it has too many scans");
    }
  }

  jpeg_decompress_struct jpeg_ = {};
  jpeg_error_mgr errors_ = {};
  jpeg_progress_mgr progress_ = {.progress_monitor = OnProgress};
  std::jmp_buf on_error_ = {};
  std::string error_;
};

}  // namespace

absl::StatusOr<StoredImage> DecodeJpeg(std::string_view file, FindMargins find_margins) {
  return JpegDecoder().Decode(file, find_margins);
}

}  // namespace lockstep
