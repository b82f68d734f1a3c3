#ifndef LOCKSTEP_CORE_DATA_FORMATS_TEXT_ENCODING_H_
#define LOCKSTEP_CORE_DATA_FORMATS_TEXT_ENCODING_H_

#include <optional>
#include <string>

#include "core/files/input_files.h"

namespace lockstep {

inline constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

// Returns iconv's name for the encoding that the text's byte-order mark shows, if it has one.
std::optional<std::string> MarkedEncoding(std::string_view text);

// `encoding` is a name that iconv knows.
absl::Status ConvertToUtf8(std::string_view text, const std::string& encoding, ByteSink write);

bool IsUtf8(std::string_view text);

// Returns the text in Unicode's composed form, NFC, so that a word has the same bytes however its
// accents were typed. Text that is not UTF-8, or is longer than 4 KiB, comes back unchanged.
std::string ToNfc(std::string_view text);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_TEXT_ENCODING_H_
