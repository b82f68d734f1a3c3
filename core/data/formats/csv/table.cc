#include "core/data/formats/csv/table.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {

std::string AdviseKey(const DataSource& source, std::string_view key, std::string_view value) {
  if (source.has_targets) return absl::StrCat("set ", key, ": ", value);
  const char* quote = value.starts_with('[') ? "'" : "";
  return absl::StrCat("add --set ", quote, "data.train.", key, "=", value, quote);
}

CsvTable::CsvTable(std::string_view text, const DataSource& source, CsvDialect dialect)
    : text_(text), source_(source), dialect_(std::move(dialect)) {
  by_loose_name_.reserve(names().size());
  for (size_t i = 0; i < names().size(); ++i) by_loose_name_.emplace(LooseName(names()[i]), i);
}

absl::StatusOr<size_t> CsvTable::Find(const std::string& name) const {
  std::vector<size_t> found;
  for (auto [at, end] = by_loose_name_.equal_range(LooseName(name)); at != end; ++at) {
    found.push_back(at->second);
  }
  const auto differs = [&](size_t column) { return names()[column] != name; };
  if (!std::ranges::all_of(found, differs)) std::erase_if(found, differs);
  if (found.size() == 1) return found.front();
  if (found.size() > 1) {
    std::ranges::sort(found);
    return Invalid(Locate(header_line()), ": columns ", found[0] + 1, " and ", found[1] + 1,
                   " are both called ", QuoteCell(name), "; rename one");
  }
  Strings shown;
  for (size_t column = 0; column < names().size(); ++column) {
    LS_TRY(CheckText(names()[column], header_line(), column));
    const std::string quoted = QuoteCell(names()[column]);
    shown.push_back(quoted.substr(1, quoted.size() - 2));
  }
  return absl::NotFoundError(absl::StrCat(Locate(header_line()), ": there is no column ",
                                          QuoteCell(name), "; ", Suggest(name, shown)));
}

absl::StatusOr<std::vector<size_t>> CsvTable::FindAll(const Strings& names) const {
  std::vector<size_t> columns;
  std::vector<bool> is_taken(dialect_.column_names.size());
  for (const std::string& name : names) {
    LS_TRY_ASSIGN(const size_t column, Find(name));
    if (is_taken[column]) {
      return Invalid(LocateHeader(column),
                     " is asked for twice; it can be only one of target, id, ",
                     "features and exclude, and once");
    }
    is_taken[column] = true;
    columns.push_back(column);
  }
  return columns;
}

absl::Status CsvTable::CheckWidth(const CsvRow& row) const {
  const bool is_short = row.cells.size() < names().size();
  if (!is_short && row.width() <= names().size()) return absl::OkStatus();
  return Invalid(
      Locate(row.line), ": the row has ", Plural(is_short ? row.cells.size() : row.width(), "cell"),
      dialect_.has_header ? ", but the header on line " : ", but the row on line ", header_line(),
      " has ", names().size(), "; ",
      is_short ? "complete the row, or remove it"
               : "name every column, and put quotes around a cell that holds the separator");
}

absl::Status CsvTable::ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use,
                                  int64_t* empty_row_line) const {
  int64_t last_line = 0;
  int64_t first_empty_line = 0;
  CsvRow row;
  for (CsvReader reader(text_.substr(dialect_.body_offset), dialect_.body_line); !reader.done();) {
    if (const absl::Status read = reader.Read(dialect_.separator, row); !read.ok()) {
      return Invalid(Locate(row.line), ": ", read.message());
    }
    if (row.width() == 0) {
      const bool has_cells = row.cells.size() > 1 || names().size() == 1;
      if (has_cells && first_empty_line == 0) first_empty_line = row.line;
      continue;
    }
    if (row.line == dialect_.footer_line) {
      if (source_.csv.totals == CsvOptions::Totals::kDrop) break;
      return Invalid(Locate(row.line),
                     ": the row looks like a total; to leave it out with any below it, ",
                     AdviseKey(source_, "totals", "drop"), ". If it is a sample, ",
                     AdviseKey(source_, "totals", "keep"));
    }
    if (empty_row_line != nullptr) *empty_row_line = first_empty_line;
    LS_TRY(CheckWidth(row));
    // Files that were joined end to end repeat the header, and perhaps the byte-order mark.
    absl::ConsumePrefix(&row.cells.front(), kUtf8Mark);
    if (dialect_.skips_repeated_header &&
        std::equal(names().begin(), names().end(), row.cells.begin()))
      continue;
    last_line = row.line;
    LS_TRY(use(row));
  }
  if (last_line == 0) {
    return Invalid(Locate(header_line()), dialect_.has_header ? ": no rows follow the header"
                                                              : ": the file has only totals");
  }
  return absl::OkStatus();
}

std::string CsvTable::Locate(int64_t line) const { return absl::StrCat(path(), ":", line); }

std::string CsvTable::Locate(int64_t line, size_t column) const {
  return absl::StrCat(Locate(line), ": column ", QuoteCell(names()[column]));
}

std::string CsvTable::AdviseOnFirstRow(int64_t line) const {
  if (dialect_.has_header || line != header_line()) return "";
  return ". If that line is a header or a title, " +
         AdviseKey(source_, "skip_rows", absl::StrCat(line));
}

absl::Status CsvTable::CheckText(std::string_view text, int64_t line, size_t column) const {
  if (absl::StrContains(text, '\0')) {
    return Invalid(Locate(line, column), " holds ", QuoteCell(text), "; remove its NUL character");
  }
  if (IsUtf8(text)) return absl::OkStatus();
  return Invalid(Locate(line, column), " holds ", QuoteCell(text),
                 ", which is not UTF-8 text; save ",
                 "the file as CSV UTF-8, or name its encoding, as in encoding: windows-1252");
}

}  // namespace lockstep
