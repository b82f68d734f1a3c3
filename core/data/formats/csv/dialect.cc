#include "core/data/formats/csv/dialect.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/data/formats/csv/cells.h"
#include "core/data/formats/csv/columns.h"
#include "core/data/formats/csv/csv_table.h"
#include "core/data/formats/csv/header.h"
#include "core/data/formats/csv/reader.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxFooterRows = 6;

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
bool EndsWithSample(std::string_view text, const DataSource& source, CsvDialect dialect) {
  text = text.substr(0, text.find_last_not_of("\r\n") + 1);
  dialect.body_offset = text.find_last_of("\r\n") + 1;
  const auto stop_at_summary = [](const CsvRow& row) {
    return IsSummaryRow(row) ? absl::CancelledError() : absl::OkStatus();
  };
  if (!CsvTable(text, source, dialect).ForEachRow(stop_at_summary).ok()) return false;
  // If the line can also be read after an opening quote, it may be the end of a longer row.
  const std::string quoted = absl::StrCat("\"", text.substr(dialect.body_offset));
  CsvRow row;
  return !source.csv.has_quotes || !CsvReader(quoted, source).Read(dialect.separator, row).ok();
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

// Unless the job sets the mark, the first number that can be read in only one way decides. Until
// the columns are known to hold numbers, what may be an address shows nothing.
Table::DecimalMark ChooseDecimalMark(const CsvTable& table, std::vector<UsedColumn> columns,
                                     bool are_known) {
  const CsvOptions::Decimal setting = table.source().csv.decimal;
  if (setting != CsvOptions::Decimal::kAuto) {
    return {setting == CsvOptions::Decimal::kPoint ? '.' : ',', "the job"};
  }
  Table::DecimalMark chosen = {table.dialect().separator == ';' ? ',' : '.', ""};
  std::erase_if(columns, [](const UsedColumn& column) { return column.is_categorical; });
  if (columns.empty()) return chosen;
  const auto stop_at_evidence = [&](const CsvRow& row) {
    for (const UsedColumn& column : columns) {
      const std::string_view cell = row.cells[column.index];
      if (cell.find_first_of(".,") == std::string_view::npos) continue;
      if (!are_known && IsAddress(cell)) continue;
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
                                           const DataRecord* record) {
  if (absl::StrContains(text.substr(0, 16), '\0')) {
    return Invalid(source.path,
                   ": this is not a text file, or is UTF-16 with no mark; save it as CSV UTF-8");
  }
  LS_TRY_ASSIGN(CsvDialect dialect, InferCsvHeader(text, source, record));

  // The other guesses look at the rows, which the header and the separator are enough to read.
  const CsvOptions::Totals totals = source.csv.totals;
  if (totals != CsvOptions::Totals::kKeep && !EndsWithSample(text, source, dialect)) {
    dialect.footer_line = FindFooter(CsvTable(text, source, dialect));
  }
  if (totals == CsvOptions::Totals::kDrop && dialect.footer_line > 0) {
    dialect.notes.push_back(absl::StrCat(source.path, ":", dialect.footer_line,
                                         ": this row of totals, and any below it, is left out"));
  }

  const CsvTable table(text, source, dialect);
  LS_TRY_ASSIGN(std::vector<UsedColumn> columns, FindUsedColumns(table, record));
  Table::DecimalMark decimal = ChooseDecimalMark(table, std::move(columns), record != nullptr);
  dialect.decimal_mark = decimal.mark;
  dialect.decimal_evidence = std::move(decimal.evidence);
  return dialect;
}

}  // namespace lockstep
