#include "core/data/formats/csv/csv_table.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/data/formats/text_encoding.h"

namespace lockstep {

CsvTable::CsvTable(std::string_view text, const DataSource& source, CsvDialect dialect)
    : Table(source, {{source.path}}, dialect.column_names, dialect.header_line),
      text_(text),
      dialect_(std::move(dialect)) {}

absl::Status CsvTable::CheckWidth(const CsvRow& row) const {
  const bool is_short = row.cells.size() < names().size();
  if (!is_short && row.width() <= names().size()) return absl::OkStatus();
  return Invalid(places().Locate(row.line), ": the row has ",
                 Plural(is_short ? row.cells.size() : row.width(), "cell"),
                 dialect_.has_header ? ", but the header on line " : ", but the row on line ",
                 header_line(), " has ", names().size(), "; ",
                 is_short ? "complete the row, or remove it"
                 : source().csv.has_quotes
                     ? "name every column, and put quotes around a cell that holds the separator"
                     : "with quotes: false, no cell can hold the separator");
}

absl::Status CsvTable::ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use,
                                  int64_t* empty_row_line) const {
  int64_t last_line = 0;
  int64_t first_empty_line = 0;
  CsvRow row;
  for (CsvReader reader(text_.substr(dialect_.body_offset), source(), dialect_.body_line);
       !reader.done();) {
    // This is how pandas and the csv module write an empty text that is a row's only cell.
    const bool is_empty_text = names().size() == 1 && !source().csv.text.empty() &&
                               text_[text_.size() - reader.bytes_left()] == '"';
    if (const absl::Status read = reader.Read(dialect_.separator, row); !read.ok()) {
      return Invalid(places().Locate(row.line), ": ", read.message());
    }
    if (row.width() == 0 && !is_empty_text) {
      const bool has_cells = row.cells.size() > 1 || names().size() == 1;
      if (has_cells && first_empty_line == 0) first_empty_line = row.line;
      continue;
    }
    if (row.line == dialect_.footer_line) {
      if (source().csv.totals == CsvOptions::Totals::kDrop) break;
      return Invalid(places().Locate(row.line),
                     ": the row looks like a total; to leave it out with any below it, ",
                     AdviseKey(source(), "totals", "drop"), ". If it is a sample, ",
                     AdviseKey(source(), "totals", "keep"));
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
    return Invalid(places().Locate(header_line()), dialect_.has_header
                                                       ? ": no rows follow the header"
                                                       : ": the file has only totals");
  }
  return absl::OkStatus();
}

}  // namespace lockstep
