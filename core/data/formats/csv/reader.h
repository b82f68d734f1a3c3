// Splits CSV text into rows and cells, as RFC 4180 does, but with any line end and separator.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_READER_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_READER_H_

#include <list>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/data/data_spec.h"

namespace lockstep {

inline constexpr size_t kMaxCsvRowBytes = 16 << 20;
inline constexpr size_t kMaxCsvColumns = 100'000;

struct CsvRow {
  int64_t line = 0;                     // The line on which the row starts, counted from 1.
  std::vector<std::string_view> cells;  // Without their quotes and the spaces around them.
  std::list<std::string> unescaped;     // Owns the cells whose escapes or line ends were rewritten.

  // The number of cells, not counting empty ones at the end.
  size_t width() const;
};

// A position in the text. A copy reads on from there without moving the original.
class CsvReader {
 public:
  CsvReader(std::string_view text, const DataSource& source, int64_t first_line = 1)
      : source_(&source), rest_(text), line_(first_line) {}

  bool done() const { return rest_.empty(); }
  size_t bytes_left() const { return rest_.size(); }
  int64_t line() const { return line_; }

  // Reads the next row. A space as the separator stands for any run of spaces and tabs. An error is
  // about the row that starts on `row.line`, and leaves the position undefined. It is OUT_OF_RANGE
  // for a row that is over a limit.
  absl::Status Read(char separator, CsvRow& row);
  // Moves past the next line end, even if that lies between quotes.
  void SkipLine();

 private:
  absl::StatusOr<std::string_view> ReadQuoted(CsvRow& row);
  std::string_view ReadPlain(char separator);
  bool ConsumeSeparator(char separator);
  absl::Status StrayQuote(std::string_view what) const;

  const DataSource* source_;
  std::string_view rest_;
  int64_t line_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_READER_H_
