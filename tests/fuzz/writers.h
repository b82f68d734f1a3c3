// Writes files for the parsers to read. It shares no code with them.

#ifndef LOCKSTEP_TESTS_FUZZ_WRITERS_H_
#define LOCKSTEP_TESTS_FUZZ_WRITERS_H_

#include <optional>
#include <string>

#include "core/base/attrs.h"

namespace lockstep::test {

std::string EncodeIntegers(const Ints& values, int bytes_each, bool big_endian = false);

std::string NpyFile(int version, const std::string& dict, const std::string& data);
std::string IdxFile(char type, const Ints& shape, const std::string& data);
// The file has llm.c's header. `bytes_each` is 2 or 4.
std::string TokenFile(const Ints& tokens, int bytes_each);

// Grey, grey with alpha, RGB or RGBA.
struct Pixels {
  int height;
  int width;
  int channels;
  std::string bytes;
};
std::string PngFile(const Pixels& pixels);
// `pixels` are indices into a palette of `colours`, whose size decides the bits that each takes.
std::string PalettePngFile(const Pixels& pixels, int colours);
// `pixels` must be grey or RGB. The file has the best quality, and EXIF data.
std::string JpegFile(const Pixels& pixels, int orientation = 1);
// Gives a JPEG file EXIF data.
std::string WithOrientation(std::string jpeg, int orientation);
// For these three, `pixels` must be RGB. No detail is lost.
std::string BmpFile(const Pixels& pixels);
std::string TiffFile(const Pixels& pixels, std::optional<int> claimed_side = {}, int pages = 1);
std::string WebpFile(const Pixels& pixels);
// A BMP file of 2 by 4 pixels, with a palette and each command of its run-length code.
std::string RunLengthBmpFile();

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_FUZZ_WRITERS_H_
