#include "core/data/formats/csv/dialect.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/reader.h"
#include "core/data/formats/csv/table.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {
namespace {

// A tie goes to the earlier separator. The tab comes first so that a file of one column, which has
// no separator, is not split at its decimal commas.
constexpr std::string_view kSeparators = "\t,;|";
constexpr int64_t kMaxHeaderLine = 100;
constexpr int64_t kMaxFooterRows = 6;

absl::Status CheckIsText(std::string_view text) {
  if (text.starts_with("PK\x03\x04") || text.starts_with("\xD0\xCF\x11\xE0")) {
    return Invalid("this is a workbook or a zip archive; save the sheet as CSV UTF-8");
  }
  if (absl::StrContains(text.substr(0, 16), '\0')) {
    return Invalid("this is not a text file, or is UTF-16 with no mark; save it as CSV UTF-8");
  }
  return absl::OkStatus();
}

size_t CountWanted(const CsvRow& row, const std::set<std::string>& wanted) {
  std::set<std::string> found;
  for (const std::string_view cell : row.cells) {
    if (std::string name = LooseName(cell); wanted.contains(name)) found.insert(std::move(name));
  }
  return found.size();
}

// Tries each separator on each of the first lines. The header is the row with the most `wanted`
// names, and among those the first of the widest. Fills in the separator, the header and the body.
absl::StatusOr<CsvDialect> FindHeader(std::string_view text, const std::string& path,
                                      const Strings& wanted) {
  std::set<std::string> loose;
  for (const std::string& name : wanted) loose.insert(LooseName(name));

  CsvDialect dialect;
  std::pair<size_t, size_t> best;  // The number of wanted names in a row, then its width.
  absl::Status first_error;
  CsvRow row;
  for (CsvReader start(absl::StripPrefix(text, kUtf8Mark));
       !start.done() && start.line() <= kMaxHeaderLine;) {
    for (const char separator : kSeparators) {
      CsvReader reader = start;
      if (const absl::Status read = reader.Read(separator, row); !read.ok()) {
        first_error.Update(At(absl::StrCat(path, ":", row.line), read));
        continue;
      }
      const std::pair score(CountWanted(row, loose), row.width());
      if (score <= best) continue;
      best = score;
      dialect.separator = separator;
      dialect.header_line = row.line;
      dialect.column_names.assign(row.cells.begin(), row.cells.begin() + row.width());
      dialect.body_offset = text.size() - reader.bytes_left();
      dialect.body_line = reader.line();
    }
    // Once a wanted name has shown the separator, the search moves by rows, so that it does not
    // start inside a cell of several lines.
    if (CsvReader next = start; best.first > 0 && next.Read(dialect.separator, row).ok()) {
      start = next;
    } else {
      start.SkipLine();
    }
  }
  if (!dialect.column_names.empty()) return dialect;
  LS_TRY(first_error);
  return Invalid(path, ": the file is empty, or has no header in its first ",
                 Plural(kMaxHeaderLine, "line"));
}

// pandas writes its index with no name, and calls that column "Unnamed: 0" when it reads it back.
std::vector<size_t> FindUnnamedColumns(const Strings& names) {
  std::vector<size_t> columns;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i].empty() || names[i].starts_with("Unnamed: ")) columns.push_back(i);
  }
  return columns;
}

bool HasOneOf(const CsvRow& row, std::initializer_list<std::string_view> words) {
  constexpr size_t kLongest = 12;
  return std::ranges::any_of(row.cells, [&](std::string_view cell) {
    return !cell.empty() && cell.size() <= kLongest &&
           std::ranges::any_of(words, [&](std::string_view word) {
             return word.front() == absl::ascii_tolower(cell.front()) &&
                    word == LooseName(absl::StripSuffix(cell, ":"));
           });
  });
}

bool IsTotalRow(const CsvRow& row) {
  return HasOneOf(row, {"total", "totals", "grandtotal", "sum"});
}

bool IsSummaryRow(const CsvRow& row) {
  return IsTotalRow(row) || HasOneOf(row, {"average", "mean", "median", "count", "min", "max"});
}

// Whether the last line is certainly a whole row, and no summary. That rules out a footer, and so
// spares most files a pass over all their rows.
bool EndsWithSample(std::string_view text, const std::string& path, CsvDialect dialect) {
  text = text.substr(0, text.find_last_not_of("\r\n") + 1);
  dialect.body_offset = text.find_last_of("\r\n") + 1;
  const auto stop_at_summary = [](const CsvRow& row) {
    return IsSummaryRow(row) ? absl::CancelledError() : absl::OkStatus();
  };
  if (!CsvTable(text, path, dialect).ForEachRow(stop_at_summary).ok()) return false;
  // If the line can also be read after an opening quote, it may be the end of a longer row.
  const std::string quoted = absl::StrCat("\"", text.substr(dialect.body_offset));
  CsvRow row;
  return !CsvReader(quoted).Read(dialect.separator, row).ok();
}

// A footer is a row of totals with nothing but a few other summaries under it. If a word such as
// "total" also stands further up, it is a category. Returns the footer's line, or 0.
int64_t FindFooter(const CsvTable& table) {
  int64_t line = 0;
  int64_t rows = 0;
  const absl::Status reached_end = table.ForEachRow([&](const CsvRow& row) {
    if (line == 0 && IsTotalRow(row)) line = row.line;
    const bool is_ruled_out = line > 0 && (++rows > kMaxFooterRows || !IsSummaryRow(row));
    return is_ruled_out ? absl::CancelledError() : absl::OkStatus();
  });
  return reached_end.ok() ? line : 0;
}

struct DecimalMark {
  char mark;
  std::string evidence;
};

// Unless the job sets the mark, the first number that can be read in only one way decides.
DecimalMark ChooseDecimalMark(const CsvTable& table, const std::vector<size_t>& numeric_columns,
                              CsvOptions::Decimal setting) {
  if (setting != CsvOptions::Decimal::kAuto) {
    return {setting == CsvOptions::Decimal::kPoint ? '.' : ',', "the job"};
  }
  DecimalMark chosen = {table.dialect().separator == ';' ? ',' : '.', ""};
  if (numeric_columns.empty()) return chosen;
  const auto stop_at_evidence = [&](const CsvRow& row) {
    for (const size_t column : numeric_columns) {
      const std::string_view cell = row.cells[column];
      if (cell.find_first_of(".,") == std::string_view::npos) continue;
      const bool takes_point = ParseNumber(cell, '.').has_value();
      if (takes_point == ParseNumber(cell, ',').has_value()) continue;
      chosen = {takes_point ? '.' : ',', absl::StrCat(QuoteCell(cell), " on line ", row.line)};
      return absl::CancelledError();
    }
    return absl::OkStatus();
  };
  table.ForEachRow(stop_at_evidence).IgnoreError();  // The reader meets a faulty row again.
  return chosen;
}

}  // namespace

absl::StatusOr<CsvDialect> InferCsvDialect(std::string_view text, const DataSource& source,
                                           const WantedColumns& wanted) {
  LS_TRY(At(source.path, CheckIsText(text)));
  LS_TRY_ASSIGN(CsvDialect dialect, FindHeader(text, source.path, wanted.names));
  dialect.unnamed_columns = FindUnnamedColumns(dialect.column_names);

  // The other guesses look at the rows, which the header and the separator are enough to read.
  const CsvTable table(text, source.path, dialect);
  LS_TRY(table.FindAll(wanted.names).status());
  if (!EndsWithSample(text, source.path, dialect)) dialect.footer_line = FindFooter(table);

  LS_TRY_ASSIGN(const std::vector<size_t> numeric_columns, table.FindAll(wanted.numeric));
  DecimalMark decimal = ChooseDecimalMark(table, numeric_columns, source.csv.decimal);
  dialect.decimal_mark = decimal.mark;
  dialect.decimal_evidence = std::move(decimal.evidence);
  return dialect;
}

}  // namespace lockstep
