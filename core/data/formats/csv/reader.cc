#include "core/data/formats/csv/reader.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/table.h"

namespace lockstep {
namespace {

bool EndsLine(char c) { return c == '\n' || c == '\r'; }

// Files with tabs are often written with no quoting. A text that starts with a quote then swallows
// the rows up to one that ends with a quote, and each line of the result looks like a whole row.
bool SpansWholeRows(std::string_view text, size_t cells) {
  const std::vector<std::string_view> lines =
      absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipEmpty());
  return cells > 1 && lines.size() > 1 && std::ranges::all_of(lines, [&](std::string_view line) {
           return static_cast<size_t>(std::ranges::count(line, '\t')) + 1 == cells;
         });
}

}  // namespace

size_t CsvRow::width() const {
  size_t count = cells.size();
  while (count > 0 && cells[count - 1].empty()) --count;
  return count;
}

void CsvReader::SkipLine() {
  rest_.remove_prefix(std::ranges::find_if(rest_, EndsLine) - rest_.begin());
  absl::ConsumePrefix(&rest_, "\r");
  absl::ConsumePrefix(&rest_, "\n");
  ++line_;
}

std::string_view CsvReader::ReadPlain(char separator) {
  const std::string_view ahead = rest_.substr(0, kMaxCsvRowBytes + 1);
  const char other = separator == CsvOptions::kSpaces ? '\t' : separator;
  const std::string_view cell(ahead.begin(), std::ranges::find_if(ahead, [&](char c) {
                                return c == separator || c == other || EndsLine(c);
                              }));
  rest_.remove_prefix(cell.size());
  return TrimCell(cell);
}

absl::StatusOr<std::string_view> CsvReader::ReadQuoted(CsvRow& row) {
  const std::string_view ahead = rest_.substr(1, kMaxCsvRowBytes);
  size_t end = ahead.find('"');
  while (end != std::string_view::npos && ahead.substr(end).starts_with("\"\"")) {
    end = ahead.find('"', end + 2);
  }
  if (end == std::string_view::npos) {
    return StrayQuote("a quote opens and never closes");
  }
  std::string_view cell = ahead.substr(0, end);
  rest_.remove_prefix(end + 2);
  if (std::ranges::any_of(cell, [](char c) { return c == '"' || c == '\r'; })) {
    cell = row.unescaped.emplace_back(
        absl::StrReplaceAll(cell, {{"\"\"", "\""}, {"\r\n", "\n"}, {"\r", "\n"}}));
  }
  line_ += std::ranges::count(cell, '\n');
  return TrimCell(cell);
}

bool CsvReader::ConsumeSeparator(char separator) {
  if (separator != CsvOptions::kSpaces) return absl::ConsumePrefix(&rest_, {&separator, 1});
  rest_.remove_prefix(std::ranges::find_if_not(rest_, absl::ascii_isblank) - rest_.begin());
  return !rest_.empty() && !EndsLine(rest_.front());
}

absl::Status CsvReader::StrayQuote(std::string_view what) const {
  return Invalid(what, "; write a quote in a cell as \"\". If no cell of the file is quoted, ",
                 AdviseKey(*source_, "quotes", "false"));
}

absl::Status CsvReader::Read(char separator, CsvRow& row) {
  row.line = line_;
  row.cells.clear();
  row.unescaped.clear();
  const std::string_view text = rest_;
  const size_t start = rest_.size();
  if (separator == CsvOptions::kSpaces) ConsumeSeparator(separator);
  do {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (source_->csv.has_quotes && rest_.starts_with('"')) {
      LS_TRY_ASSIGN(row.cells.emplace_back(), ReadQuoted(row));
      if (!ReadPlain(separator).empty()) {
        return StrayQuote("text follows a closing quote");
      }
    } else {
      row.cells.push_back(ReadPlain(separator));
    }
    if (start - rest_.size() > kMaxCsvRowBytes || row.cells.size() > kMaxCsvColumns) {
      return absl::OutOfRangeError(
          absl::StrCat("the row is over the limit of ",
                       row.cells.size() > kMaxCsvColumns ? Plural(kMaxCsvColumns, "column")
                                                         : FormatBytes(kMaxCsvRowBytes),
                       "; save so wide a table as arrays with numpy.save, and use format: npy"));
    }
  } while (ConsumeSeparator(separator));
  if (separator == '\t' && line_ > row.line &&
      SpansWholeRows(text.substr(0, start - rest_.size()), row.cells.size())) {
    return StrayQuote(absl::StrCat("a quote opens here and closes on line ", line_,
                                   ", which would make one row of those lines"));
  }
  SkipLine();
  return absl::OkStatus();
}

}  // namespace lockstep
