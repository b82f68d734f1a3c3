// Decodes BMP. libjpeg-turbo has a reader, but it needs a path, and refuses files of 1 bit, with
// the top row first, or with the longer headers that today's editors write.

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/data/formats/image/codecs.h"

namespace lockstep {
namespace {

class BmpDecoder {
 public:
  // The header follows the file's first 14 bytes, and starts with its own size. The oldest one has
  // narrower fields.
  BmpDecoder(std::string_view file, bool keeps_indices)
      : file_(file),
        header_bytes_(Number(14, 4)),
        is_oldest_(header_bytes_ == 12),
        keeps_indices_(keeps_indices) {}

  absl::StatusOr<StoredImage> Decode() {
    if (!is_oldest_ && (header_bytes_ < 40 || header_bytes_ > 124)) {
      return DamagedImage("BMP", "its header is invalid");
    }
    const int64_t width = is_oldest_ ? Number(18, 2) : Number(18, 4);
    const int64_t height = static_cast<int32_t>(is_oldest_ ? Number(20, 2) : Number(22, 4));
    LS_TRY_ASSIGN(PixelLease lease, AdmitImage(std::abs(height), width, file_));
    bits_ = Number(is_oldest_ ? 24 : 28, 2);
    const uint32_t compression = is_oldest_ ? kNone : Number(30, 4);
    const bool has_palette = bits_ == 1 || bits_ == 4 || bits_ == 8;
    const bool has_colours = bits_ == 16 || bits_ == 24 || bits_ == 32;
    const bool has_runs =
        (compression == kRuns8 && bits_ == 8) || (compression == kRuns4 && bits_ == 4);
    const bool has_masks = compression == kMasks && has_colours;
    if (!has_runs && !has_masks && (compression != kNone || (!has_palette && !has_colours))) {
      return Invalid("this kind of BMP file cannot be read (", bits_, " bits, compression ",
                     compression, "); save it as PNG");
    }
    if (bits_ == 16) masks_ = {0x7C00, 0x03E0, 0x001F, 0};
    if (has_masks) {
      masks_ = {Number(54, 4), Number(58, 4), Number(62, 4),
                header_bytes_ >= 56 ? Number(66, 4) : 0};
    }
    image_ = Raster<uint8_t>(std::abs(height), width, masks_[3] != 0 ? 4 : 3);
    const std::string_view data = file_.substr(std::min<size_t>(Number(10, 4), file_.size()));
    if (!(has_runs ? ReadRuns(data) : ReadRows(data)))
      return DamagedImage("BMP", "it is truncated");
    constexpr int kBottomRowFirst = 4;
    return StoredImage{std::move(lease), std::move(image_), height > 0 ? kBottomRowFirst : 1};
  }

 private:
  enum Compression : uint32_t { kNone, kRuns8, kRuns4, kMasks };

  uint32_t Number(size_t at, size_t size) const { return NumberAt(file_, at, size); }

  // Returns value number `index` of `bytes`. The high bits of a byte come first.
  uint32_t ValueAt(std::string_view bytes, int64_t index) const {
    const int64_t bit = index * bits_;
    if (bits_ >= 8) return NumberAt(bytes, bit / 8, bits_ / 8);
    return NumberAt(bytes, bit / 8, 1) >> (8 - bits_ - bit % 8) & ((1U << bits_) - 1);
  }

  // A value of up to 8 bits is an index into the palette, which follows the header.
  void Paint(int64_t y, int64_t x, uint32_t value) {
    if (y >= image_.height || x >= image_.width) return;
    if (bits_ <= 8) {
      value = keeps_indices_ ? value * 0x010101
                             : Number(14 + header_bytes_ + value * (is_oldest_ ? 3 : 4), 3);
    }
    for (int64_t c = 0; c < image_.channels; ++c) {
      image_.at(y, x)[c] = uint64_t{value & masks_[c]} * 255 / std::max(masks_[c], 1U);
    }
  }

  // Each row is padded to a multiple of 4 bytes.
  bool ReadRows(std::string_view data) {
    const int64_t row_bytes = (image_.width * bits_ + 7) / 8;
    const int64_t stride = (row_bytes + 3) / 4 * 4;
    if (std::ssize(data) < stride * (image_.height - 1) + row_bytes) return false;
    for (int64_t y = 0; y < image_.height; ++y) {
      const std::string_view row = data.substr(y * stride);
      for (int64_t x = 0; x < image_.width; ++x) Paint(y, x, ValueAt(row, x));
    }
    return true;
  }

  // The data is pairs of a count and a byte to repeat. After a count of 0, the byte is a command,
  // or else the number of plain values that follow. Skipped pixels have the palette's first colour.
  bool ReadRuns(std::string_view data) {
    enum Command : uint32_t { kEndOfRow, kEndOfImage, kSkip };
    for (int64_t i = 0; i < image_.height * image_.width; ++i) {
      Paint(i / image_.width, i % image_.width, 0);
    }
    int64_t y = 0;
    int64_t x = 0;
    for (size_t at = 0; y < image_.height && at + 2 <= data.size(); at += 2) {
      const uint32_t count = NumberAt(data, at, 1);
      const uint32_t byte = NumberAt(data, at + 1, 1);
      if (count > 0) {
        for (uint32_t i = 0; i < count; ++i)
          Paint(y, x++, ValueAt(data.substr(at + 1), i % (8 / bits_)));
      } else if (byte == kEndOfRow) {
        ++y;
        x = 0;
      } else if (byte == kEndOfImage) {
        return true;
      } else if (byte == kSkip) {
        at += 2;
        x += NumberAt(data, at, 1);
        y += NumberAt(data, at + 1, 1);
      } else {
        for (uint32_t i = 0; i < byte; ++i) Paint(y, x++, ValueAt(data.substr(at + 2), i));
        at += (size_t{byte} * bits_ + 15) / 16 * 2;
      }
    }
    return y >= image_.height;
  }

  std::string_view file_;
  uint32_t header_bytes_;
  bool is_oldest_;
  bool keeps_indices_;
  uint32_t bits_ = 0;
  std::array<uint32_t, 4> masks_ = {0xFF0000, 0x00FF00, 0x0000FF, 0};  // Of R, G, B and alpha.
  Raster<uint8_t> image_;
};

}  // namespace

absl::StatusOr<StoredImage> DecodeBmp(std::string_view file, const ImageTransform& transform) {
  return BmpDecoder(file, transform.keeps_indices).Decode();
}

}  // namespace lockstep
