#include "tests/fuzz/writers.h"

#include <png.h>
#include <turbojpeg.h>
#include <webp/encode.h>

#include <array>

#include "absl/log/check.h"

namespace lockstep::test {

std::string EncodeIntegers(const Ints& values, int bytes_each, bool big_endian) {
  std::string bytes;
  for (const int64_t value : values) {
    for (int i = 0; i < bytes_each; ++i) {
      bytes += static_cast<char>(value >> 8 * (big_endian ? bytes_each - 1 - i : i));
    }
  }
  return bytes;
}

std::string NpyFile(int version, const std::string& dict, const std::string& data) {
  return "\x93NUMPY" + EncodeIntegers({version}, 2) +
         EncodeIntegers({std::ssize(dict) + 1}, version == 1 ? 2 : 4) + dict + "\n" + data;
}

std::string IdxFile(char type, const Ints& shape, const std::string& data) {
  return EncodeIntegers({0, 0, type, std::ssize(shape)}, 1) + EncodeIntegers(shape, 4, true) + data;
}

std::string TokenFile(const Ints& tokens, int bytes_each) {
  Ints header = {bytes_each == 2 ? 20240520 : 20240801, bytes_each == 2 ? 1 : 7,
                 std::ssize(tokens)};
  header.resize(256);
  return EncodeIntegers(header, 4) + EncodeIntegers(tokens, bytes_each);
}

std::string PngFile(const Pixels& pixels) {
  constexpr std::array<png_uint_32, 4> kFormats = {PNG_FORMAT_GRAY, PNG_FORMAT_GA, PNG_FORMAT_RGB,
                                                   PNG_FORMAT_RGBA};
  png_image image = {.version = PNG_IMAGE_VERSION,
                     .width = static_cast<png_uint_32>(pixels.width),
                     .height = static_cast<png_uint_32>(pixels.height),
                     .format = kFormats.at(pixels.channels - 1)};
  std::string file(2 * pixels.bytes.size() + 1024, 0);
  size_t size = file.size();
  CHECK(png_image_write_to_memory(&image, file.data(), &size, 0, pixels.bytes.data(), 0, nullptr));
  return file.substr(0, size);
}

std::string PalettePngFile(const Pixels& pixels, int colours) {
  png_image image = {.version = PNG_IMAGE_VERSION,
                     .width = static_cast<png_uint_32>(pixels.width),
                     .height = static_cast<png_uint_32>(pixels.height),
                     .format = PNG_FORMAT_RGB_COLORMAP,
                     .colormap_entries = static_cast<png_uint_32>(colours)};
  std::string palette;
  for (int i = 0; i < 3 * colours; ++i) palette += static_cast<char>(200 - 7 * i);
  std::string file(2 * pixels.bytes.size() + 2048, 0);
  size_t size = file.size();
  CHECK(png_image_write_to_memory(&image, file.data(), &size, 0, pixels.bytes.data(), 0,
                                  palette.data()));
  return file.substr(0, size);
}

std::string JpegFile(const Pixels& pixels, int orientation) {
  const bool is_grey = pixels.channels == 1;
  tjhandle encoder = tj3Init(TJINIT_COMPRESS);
  tj3Set(encoder, TJPARAM_QUALITY, 100);
  tj3Set(encoder, TJPARAM_SUBSAMP, is_grey ? TJSAMP_GRAY : TJSAMP_444);
  unsigned char* bytes = nullptr;
  size_t size = 0;
  CHECK_EQ(
      tj3Compress8(encoder, reinterpret_cast<const unsigned char*>(pixels.bytes.data()),
                   pixels.width, 0, pixels.height, is_grey ? TJPF_GRAY : TJPF_RGB, &bytes, &size),
      0);
  std::string file(bytes, bytes + size);
  tj3Free(bytes);
  tj3Destroy(encoder);
  return WithOrientation(std::move(file), orientation);
}

std::string WithOrientation(std::string jpeg, int orientation) {
  const std::string exif = std::string("Exif\0\0II", 8) +
                           EncodeIntegers({42, 8, 0, 1, 0x0112, 3, 1, 0, orientation, 0, 0, 0}, 2);
  return jpeg.insert(2, "\xFF\xE1" + EncodeIntegers({std::ssize(exif) + 2}, 2, true) + exif);
}

std::string BmpFile(const Pixels& pixels) {
  std::string rows;
  for (int y = 0; y < pixels.height; ++y) {
    for (int x = 0; x < pixels.width; ++x) {
      for (const int c : {2, 1, 0}) rows += pixels.bytes[3 * (y * pixels.width + x) + c];
    }
    rows.resize((rows.size() + 3) / 4 * 4);
  }
  return "BM" +
         EncodeIntegers({54 + std::ssize(rows), 0, 54, 40, pixels.width, -pixels.height,
                         24 << 16 | 1, 0, 0, 0, 0, 0, 0},
                        4) +
         rows;
}

std::string RunLengthBmpFile() {
  return "BM" +
         EncodeIntegers({80, 0, 62, 40, 4, 2, 8 << 16 | 1, 1, 0, 0, 0, 2, 0, 0xFF, 0xFF00}, 4) +
         EncodeIntegers({1, 1, 0, 3, 0, 1, 0, 0, 0, 0, 0, 2, 1, 0, 3, 1, 0, 1}, 1);
}

// The pages' directories come first, and share one strip.
std::string TiffFile(const Pixels& pixels, std::optional<int> claimed_side, int pages) {
  constexpr int kDirectoryBytes = 2 + 7 * 12 + 4;
  std::string file = "II" + EncodeIntegers({42, 8, 0}, 2);
  for (int page = 1; page <= pages; ++page) {
    file += EncodeIntegers({7}, 2);
    for (const auto& [tag, value] : {std::pair{256, claimed_side.value_or(pixels.width)},
                                     {257, claimed_side.value_or(pixels.height)},
                                     {258, 8},
                                     {262, 2},
                                     {273, 8 + pages * kDirectoryBytes},
                                     {277, 3},
                                     {279, 3 * pixels.height * pixels.width}}) {
      file += EncodeIntegers({tag, 4}, 2) + EncodeIntegers({1, value}, 4);
    }
    file += EncodeIntegers({page < pages ? 8 + page * kDirectoryBytes : 0}, 4);
  }
  return file + pixels.bytes;
}

std::string WebpFile(const Pixels& pixels) {
  uint8_t* bytes = nullptr;
  const size_t size = WebPEncodeLosslessRGB(reinterpret_cast<const uint8_t*>(pixels.bytes.data()),
                                            pixels.width, pixels.height, 3 * pixels.width, &bytes);
  std::string file(bytes, bytes + size);
  WebPFree(bytes);
  return file;
}

}  // namespace lockstep::test
