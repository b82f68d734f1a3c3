#include "core/data/formats/text_encoding.h"

#include <iconv.h>
#include <utf8_validity.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"

namespace lockstep {

std::optional<std::string> MarkedEncoding(std::string_view text) {
  if (text.starts_with(kUtf8Mark)) return "UTF-8";
  if (text.starts_with("\xFF\xFE")) return "UTF-16LE";
  if (text.starts_with("\xFE\xFF")) return "UTF-16BE";
  return std::nullopt;
}

absl::Status ConvertToUtf8(std::string_view text, const std::string& encoding, ByteSink write) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return Invalid("the encoding '", encoding, "' is unknown; name one such as windows-1252");
  }
  const absl::Cleanup close = [&] { iconv_close(converter); };
  std::array<char, 16 << 10> block;
  char* in = const_cast<char*>(text.data());
  int64_t line = 1;
  for (size_t left = text.size(); left > 0;) {
    char* out = block.data();
    size_t room = block.size();
    const bool failed =
        iconv(converter, &in, &left, &out, &room) == static_cast<size_t>(-1) && errno != E2BIG;
    line += std::count(block.data(), out, '\n');
    if (failed) {
      return Invalid("line ", line, " is not valid ", encoding, "; save the file as UTF-8");
    }
    LS_TRY(write({block.data(), out}));
  }
  return absl::OkStatus();
}

bool IsUtf8(std::string_view text) { return utf8_range::IsStructurallyValid(text); }

std::string ToNfc(std::string_view text) {
  constexpr size_t kLongest = 4096;  // utf8proc sorts a run of accents in quadratic time.
  if (text.size() > kLongest || std::ranges::all_of(text, absl::ascii_isascii)) {
    return std::string(text);
  }
  utf8proc_uint8_t* composed = nullptr;
  const absl::Cleanup release = [&] { std::free(composed); };
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                   &composed, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  return size < 0 ? std::string(text) : std::string(composed, composed + size);
}

}  // namespace lockstep
