// Decodes TIFF with libtiff. Its RGBA interface knows every colour model, but keeps only 8 bits and
// multiplies by alpha, so plain grey and RGB values are read as they are stored.

#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/data/formats/image/codecs.h"

namespace lockstep {
namespace {

template <typename T>
void DivideByAlpha(const Raster<T>& image) {
  for (int64_t i = 0; i < image.height * image.width; ++i) {
    T* pixel = &image.pixels[i * image.channels];
    const int64_t alpha = pixel[image.channels - 1];
    for (int64_t c = 0; c < image.channels - 1; ++c) {
      pixel[c] = alpha == 0 ? 0 : std::min(image.kWhite, pixel[c] * image.kWhite / alpha);
    }
  }
}

class TiffDecoder {
 public:
  explicit TiffDecoder(std::string_view file) : file_(file) {
    constexpr tmsize_t kMostBytes = 8 * kMaxImagePixels;
    TIFFOpenOptions* options = TIFFOpenOptionsAlloc();
    TIFFOpenOptionsSetMaxCumulatedMemAlloc(options, kMostBytes);
    TIFFOpenOptionsSetErrorHandlerExtR(options, OnError, this);
    TIFFOpenOptionsSetWarningHandlerExtR(options, OnError, nullptr);
    tiff_ = TIFFClientOpenExt(
        "image", "r", this, OnRead,
        /*write*/ [](thandle_t, void*, tmsize_t) { return tmsize_t{-1}; }, OnSeek,
        /*close*/ [](thandle_t) { return 0; }, OnSize, nullptr, nullptr, options);
    TIFFOpenOptionsFree(options);
  }
  TiffDecoder(const TiffDecoder&) = delete;
  ~TiffDecoder() {
    if (tiff_ != nullptr) TIFFClose(tiff_);
  }

  absl::StatusOr<StoredImage> Decode(bool keeps_indices) {
    if (tiff_ == nullptr) return Damaged();
    height_ = Field<uint32_t>(TIFFTAG_IMAGELENGTH);
    width_ = Field<uint32_t>(TIFFTAG_IMAGEWIDTH);
    LS_TRY_ASSIGN(PixelLease lease, AdmitImage(height_, width_, file_));
    const bool is_tiled = TIFFIsTiled(tiff_) != 0;
    block_width_ = is_tiled ? Field<uint32_t>(TIFFTAG_TILEWIDTH) : width_;
    block_height_ = is_tiled ? Field<uint32_t>(TIFFTAG_TILELENGTH)
                             : std::min<int64_t>(Field<uint32_t>(TIFFTAG_ROWSPERSTRIP), height_);
    LS_TRY(CheckImageSize(block_height_, block_width_, file_));
    const int orientation = Field(TIFFTAG_ORIENTATION);
    LS_TRY_ASSIGN(Image image, ReadPixels(keeps_indices));
    LS_TRY(CheckIsNoStack());
    return StoredImage{std::move(lease), std::move(image),
                       orientation >= 1 && orientation <= 8 ? orientation : 1};
  }

 private:
  template <typename T = uint16_t>
  T Field(uint32_t tag) const {
    T value = 0;
    TIFFGetFieldDefaulted(tiff_, tag, &value);
    return value;
  }

  absl::Status Damaged() const { return DamagedImage("TIFF", error_); }

  absl::StatusOr<Image> ReadPixels(bool keeps_indices) {
    const int bits = Field(TIFFTAG_BITSPERSAMPLE);
    const int format = Field(TIFFTAG_SAMPLEFORMAT);
    if (bits > 16 || (format != SAMPLEFORMAT_UINT && format != SAMPLEFORMAT_VOID)) {
      return Invalid("the TIFF file holds signed, floating-point or 32-bit values, whose scale is ",
                     "unknown; save it with 8 or 16 unsigned bits, or use format npy");
    }
    const int model = Field(TIFFTAG_PHOTOMETRIC);
    const bool has_indices = keeps_indices && model == PHOTOMETRIC_PALETTE;
    if (keeps_indices && bits != 8 && bits != 16 && (bits != 1 || has_indices))
      return Invalid("the TIFF file has ", bits, " bits a value; save the mask with 8, or as PNG");
    const bool is_grey =
        model == PHOTOMETRIC_MINISBLACK || model == PHOTOMETRIC_MINISWHITE || has_indices;
    const int colours = is_grey ? 1 : 3;
    const int bands = Field(TIFFTAG_SAMPLESPERPIXEL);
    if (bands > (is_grey ? 2 : 5) || (model == PHOTOMETRIC_RGB && (bands < 3 || bands > 4))) {
      return Invalid("the TIFF file has ", bands,
                     " bands; save it as grey or RGB, or use format npy");
    }
    if ((!is_grey && model != PHOTOMETRIC_RGB) || (bits != 8 && bits != 16)) return ReadAsRgb();
    return bits == 8 ? ReadStored<uint8_t>(colours, bands) : ReadStored<uint16_t>(colours, bands);
  }

  template <typename T>
  absl::StatusOr<Image> ReadStored(int colours, int bands) {
    uint16_t extras = 0;
    const uint16_t* kinds = nullptr;
    TIFFGetFieldDefaulted(tiff_, TIFFTAG_EXTRASAMPLES, &extras, &kinds);
    const int extra = bands > colours && extras > 0 ? kinds[0] : EXTRASAMPLE_UNSPECIFIED;
    Raster<T> image(height_, width_, extra == EXTRASAMPLE_UNSPECIFIED ? colours : bands);
    // A block is a strip or a tile. It holds one band if the file is planar, and otherwise all.
    const int in_block = Field(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE ? 1 : bands;
    const Raster<T> block(block_height_, block_width_, in_block);
    for (int band = 0; band < image.channels; band += in_block) {
      for (int64_t top = 0; top < height_; top += block_height_) {
        for (int64_t left = 0; left < width_; left += block_width_) {
          LS_TRY(CopyBlock(top, left, band, block, image));
        }
      }
    }
    if (Field(TIFFTAG_PHOTOMETRIC) == PHOTOMETRIC_MINISWHITE) {
      for (int64_t i = 0; i < height_ * width_; ++i)
        image.pixels[i * image.channels] ^= image.kWhite;
    }
    if (extra == EXTRASAMPLE_ASSOCALPHA) DivideByAlpha(image);
    return Image(std::move(image));
  }

  template <typename T>
  absl::Status CopyBlock(int64_t top, int64_t left, int band, const Raster<T>& block,
                         const Raster<T>& image) {
    const int64_t rows = std::min(block.height, height_ - top);
    const tmsize_t bytes = rows * block.width * block.channels * sizeof(T);
    T* values = block.pixels.get();
    const tmsize_t read =
        TIFFIsTiled(tiff_) != 0
            ? TIFFReadEncodedTile(tiff_, TIFFComputeTile(tiff_, left, top, 0, band), values, bytes)
            : TIFFReadEncodedStrip(tiff_, TIFFComputeStrip(tiff_, top, band), values, bytes);
    if (read != bytes) return Damaged();
    for (int64_t y = 0; y < rows; ++y) {
      for (int64_t x = 0; x < std::min(block.width, width_ - left); ++x) {
        std::copy_n(block.at(y, x), std::min(block.channels, image.channels),
                    image.at(top + y, left + x) + band);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Image> ReadAsRgb() {
    std::array<char, 1024> reason = {};
    TIFFRGBAImage reader = {};
    if (TIFFRGBAImageBegin(&reader, tiff_, /*stop=*/1, reason.data()) == 0) {
      return Invalid("this kind of TIFF file cannot be read (", reason.data(), "); save it as PNG");
    }
    const absl::Cleanup end = [&] { TIFFRGBAImageEnd(&reader); };
    reader.req_orientation = reader.orientation;  // Keeps the rows as they are stored.
    std::vector<uint32_t> packed(height_ * width_);
    if (TIFFRGBAImageGet(&reader, packed.data(), width_, height_) == 0) return Damaged();
    Raster<uint8_t> image(height_, width_, 3);
    uint8_t* out = image.pixels.get();
    for (const uint32_t pixel : packed) {
      for (const uint32_t value : {TIFFGetR(pixel), TIFFGetG(pixel), TIFFGetB(pixel)})
        *out++ = value;
    }
    return Image(std::move(image));
  }

  // A second page of the same size is another slice or channel, rather than a preview or a mask.
  absl::Status CheckIsNoStack() {
    if (TIFFReadDirectory(tiff_) == 0 || Field<uint32_t>(TIFFTAG_IMAGELENGTH) != height_ ||
        Field<uint32_t>(TIFFTAG_IMAGEWIDTH) != width_ ||
        (Field<uint32_t>(TIFFTAG_SUBFILETYPE) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) != 0) {
      return absl::OkStatus();
    }
    return Invalid("the TIFF file has several pages; save each as a file, or use format npy");
  }

  // Keeps the latest error. A warning comes with no decoder, and is dropped.
  [[gnu::format(printf, 4, 0)]] static int OnError(TIFF* /*tiff*/, void* decoder,
                                                   const char* /*module*/, const char* format,
                                                   va_list arguments) {
    std::array<char, 200> message = {};
    std::vsnprintf(message.data(), message.size(), format, arguments);
    if (decoder != nullptr) static_cast<TiffDecoder*>(decoder)->error_ = message.data();
    return 1;
  }
  static tmsize_t OnRead(thandle_t decoder, void* out, tmsize_t count) {
    TiffDecoder& self = *static_cast<TiffDecoder*>(decoder);
    if (self.position_ >= self.file_.size()) return 0;
    const size_t read = self.file_.copy(static_cast<char*>(out), count, self.position_);
    self.position_ += read;
    return static_cast<tmsize_t>(read);
  }
  static toff_t OnSeek(thandle_t decoder, toff_t offset, int from) {
    toff_t& position = static_cast<TiffDecoder*>(decoder)->position_;
    return position = offset + (from == SEEK_SET   ? 0
                                : from == SEEK_CUR ? position
                                                   : OnSize(decoder));
  }
  static toff_t OnSize(thandle_t decoder) {
    return static_cast<TiffDecoder*>(decoder)->file_.size();
  }

  std::string_view file_;
  toff_t position_ = 0;
  std::string error_ = "it is truncated";
  TIFF* tiff_ = nullptr;
  int64_t height_ = 0;
  int64_t width_ = 0;
  int64_t block_height_ = 0;
  int64_t block_width_ = 0;
};

}  // namespace

absl::StatusOr<StoredImage> DecodeTiff(std::string_view file, const ImageTransform& transform) {
  return TiffDecoder(file).Decode(transform.keeps_indices);
}

}  // namespace lockstep
