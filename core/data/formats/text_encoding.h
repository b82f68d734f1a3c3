#ifndef LOCKSTEP_CORE_DATA_FORMATS_TEXT_ENCODING_H_
#define LOCKSTEP_CORE_DATA_FORMATS_TEXT_ENCODING_H_

#include <optional>
#include <string>

#include "core/files/input_files.h"

namespace lockstep {

inline constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

// What the text's byte-order mark says, by iconv's name.
std::optional<std::string> MarkedEncoding(std::string_view text);

// `encoding` is one of iconv's.
absl::Status ConvertToUtf8(std::string_view text, const std::string& encoding, ByteSink write);

bool IsUtf8(std::string_view text);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_TEXT_ENCODING_H_
