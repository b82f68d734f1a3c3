// Writes files for the parsers to read. It shares no code with them.

#ifndef LOCKSTEP_TESTS_FUZZ_WRITERS_H_
#define LOCKSTEP_TESTS_FUZZ_WRITERS_H_

#include <string>

#include "core/base/attrs.h"

namespace lockstep::test {

std::string EncodeIntegers(const Ints& values, int bytes_each, bool big_endian = false);

std::string NpyFile(int version, const std::string& dict, const std::string& data);
std::string IdxFile(char type, const Ints& shape, const std::string& data);
// With llm.c's header, for 2 or 4 bytes a token.
std::string TokenFile(const Ints& tokens, int bytes_each);

// Grey, grey with alpha, RGB or RGBA.
struct Pixels {
  int height;
  int width;
  int channels;
  std::string bytes;
};
std::string PngFile(const Pixels& pixels);
// Of grey or RGB, at the best quality, with EXIF data.
std::string JpegFile(const Pixels& pixels, int orientation = 1);

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_FUZZ_WRITERS_H_
