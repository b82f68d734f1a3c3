#include "core/data/formats/csv/other_formats.h"

#include <algorithm>

#include "absl/strings/match.h"

namespace lockstep {

absl::Status CheckIsNoOtherFormat(std::string_view bytes) {
  using std::string_view_literals::operator""sv;
  const auto starts = [&](std::initializer_list<std::string_view> signatures) {
    return std::ranges::any_of(signatures, [&](auto one) { return bytes.starts_with(one); });
  };
  const auto convert = [](const char* format, const char* reader) {
    return Invalid("this is ", format, ", not CSV; convert it, as with pandas.", reader,
                   ".to_csv(NEW, index=False)");
  };
  if (starts({"PAR1"}) && bytes.ends_with("PAR1"))
    return Invalid("this is Parquet, not CSV; set format: parquet");
  if (starts({"ARROW1\0"sv})) return convert("Arrow", "read_feather(OLD)");
  if (starts({"\x89HDF\r\n"})) return convert("HDF5", "read_hdf(OLD)");
  if (starts({"SQLite format 3"})) return convert("SQLite", "read_sql(QUERY, DATABASE)");
  if (starts({"\x80\x02", "\x80\x03", "\x80\x04", "\x80\x05"})) {
    return convert("a pickle", "read_pickle(OLD)");
  }
  if (starts({"{\""}) && (absl::StrContains(bytes, "}\n{") || absl::StrContains(bytes, "}\r\n{"))) {
    return Invalid("this is JSON Lines, not CSV; set format: jsonl");
  }
  if (starts({"{\"", "{\n", "[{", "[\n"})) return convert("JSON", "read_json(OLD)");
  if (starts({"\x93NUMPY"})) return Invalid("this is a NumPy array, not CSV; use format: npy");

  // A workbook is a zip archive whose first entry, named at byte 30, is one of these.
  const bool is_zip = starts({"PK\x03\x04"});
  const auto is_first_entry = [&](std::string_view name) {
    return is_zip && bytes.size() > 30 && bytes.substr(30).starts_with(name);
  };
  const auto entries = {"[Content_Types]", "_rels/", "docProps/", "xl/", "mimetype"};
  if (starts({"\xD0\xCF\x11\xE0"}) || std::ranges::any_of(entries, is_first_entry)) {
    return Invalid("this is a workbook, not CSV; save the sheet as CSV UTF-8");
  }
  const auto unpack = [](const char* format) {
    return Invalid("this is ", format, "; unpack the CSV file first, as only gzip is read packed");
  };
  if (is_zip) return unpack("a zip archive");
  if (starts({"7z\xBC\xAF"})) return unpack("a 7z archive");
  if (starts({"\xFD"
              "7zXZ"}))
    return unpack("packed with xz");
  if (starts({"\x28\xB5\x2F\xFD"})) return unpack("packed with zstd");
  if (starts({"BZh"}) && bytes.size() > 4 && bytes.substr(4).starts_with("1AY&SY")) {
    return unpack("packed with bzip2");
  }
  if (bytes.size() > 257 && bytes[256] == '\0' && bytes.substr(257).starts_with("ustar")) {
    return unpack("a tar archive");
  }
  return absl::OkStatus();
}

}  // namespace lockstep
