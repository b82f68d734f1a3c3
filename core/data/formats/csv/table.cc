#include "core/data/formats/csv/table.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {

std::string AdviseKey(const DataSource& source, std::string_view key, std::string_view value) {
  // Only a source of that format takes these keys, although any table may be read from a CSV file.
  if (source.format != "csv") return "convert the file to " + source.format;
  if (source.has_targets) return absl::StrCat("set ", key, ": ", value);
  const char* quote = value.starts_with('[') ? "'" : "";
  return absl::StrCat("add --set ", quote, "data.train.", key, "=", value, quote);
}

bool IsIndexName(std::string_view name) {
  return name.empty() || name.starts_with("Unnamed: ") || name.starts_with("__index_level_");
}

std::string RowPlaces::Locate(int64_t line) const {
  const std::string& path = paths.at(line >> kFileShift);
  const auto number = static_cast<uint32_t>(line);
  if (number == 0) return path;
  return counts_rows ? absl::StrCat(path, ": row ", number - 1, " (counting from 0)")
                     : absl::StrCat(path, ":", number);
}

std::string RowPlaces::Name(int64_t line) const {
  const auto number = static_cast<uint32_t>(line);
  return absl::StrCat(counts_rows ? "row " : "line ", counts_rows ? number - 1 : number,
                      paths.size() > 1 ? " of " + paths.at(line >> kFileShift) : "");
}

Table::Table(const DataSource& source, RowPlaces places, Strings names, int64_t header_line)
    : source_(source),
      places_(std::move(places)),
      names_(std::move(names)),
      header_line_(header_line) {
  by_loose_name_.reserve(names_.size());
  for (size_t i = 0; i < names_.size(); ++i) by_loose_name_.emplace(LooseName(names_[i]), i);
}

absl::StatusOr<size_t> Table::Find(const std::string& name, bool is_read) const {
  std::vector<size_t> found;
  for (auto [at, end] = by_loose_name_.equal_range(LooseName(name)); at != end; ++at) {
    found.push_back(at->second);
  }
  const auto differs = [&](size_t column) { return names()[column] != name; };
  if (!std::ranges::all_of(found, differs)) std::erase_if(found, differs);
  if (found.size() == 1 && is_read) LS_TRY(CheckIsReadable(found.front()));
  if (found.size() == 1) return found.front();
  if (found.size() > 1) {
    std::ranges::sort(found);
    return Invalid(places_.Locate(header_line()), ": columns ", found[0] + 1, " and ", found[1] + 1,
                   " are both called ", QuoteCell(name), "; rename one");
  }
  if (!source_.csv.has_quotes && !names_.empty() && names_.front().starts_with('"'))
    return Invalid(places_.Locate(header_line()), ": the names are in quotes; ",
                   AdviseKey(source_, "quotes", "true"));
  Strings shown;
  for (size_t column = 0; column < names().size(); ++column) {
    LS_TRY(CheckText(names()[column], header_line(), column));
    const std::string quoted = QuoteCell(names()[column]);
    shown.push_back(quoted.substr(1, quoted.size() - 2));
  }
  return absl::NotFoundError(absl::StrCat(places_.Locate(header_line()), ": there is no column ",
                                          QuoteCell(name), "; ", Suggest(name, shown)));
}

absl::StatusOr<std::vector<size_t>> Table::FindAll(const Strings& names, bool are_read) const {
  std::vector<size_t> columns;
  std::vector<bool> is_taken(names_.size());
  for (const std::string& name : names) {
    LS_TRY_ASSIGN(const size_t column, Find(name, are_read));
    if (is_taken[column]) {
      return Invalid(LocateHeader(column),
                     " is asked for twice; it can be only one of target, id, text, ",
                     "features and exclude, and once");
    }
    is_taken[column] = true;
    columns.push_back(column);
  }
  return columns;
}

std::string Table::Locate(int64_t line, size_t column) const {
  return absl::StrCat(places_.Locate(line), ": column ", QuoteCell(names()[column]));
}

std::string Table::AdviseOnFirstRow(int64_t line) const {
  if (has_header() || line != header_line()) return "";
  return ". If that line is a header or a title, " +
         AdviseKey(source_, "skip_rows", absl::StrCat(line));
}

absl::Status Table::CheckText(std::string_view text, int64_t line, size_t column) const {
  if (absl::StrContains(text, '\0')) {
    return Invalid(Locate(line, column), " holds ", QuoteCell(text), "; remove its NUL character");
  }
  if (IsUtf8(text)) return absl::OkStatus();
  return Invalid(Locate(line, column), " holds ", QuoteCell(text),
                 ", which is not UTF-8 text; save ",
                 "the file as CSV UTF-8, or name its encoding, as in encoding: windows-1252");
}

}  // namespace lockstep
