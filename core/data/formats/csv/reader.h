// Splits CSV text into rows and cells, as RFC 4180 does, but with any line end and separator.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_READER_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_READER_H_

#include <list>
#include <string>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

inline constexpr size_t kMaxCsvRowBytes = 16 << 20;
inline constexpr size_t kMaxCsvColumns = 100'000;

struct CsvRow {
  int64_t line = 0;                     // On which it starts, from 1.
  std::vector<std::string_view> cells;  // Without their quotes and the spaces around them.
  std::list<std::string> unescaped;     // Holds the cells that are not in the text as they stand.

  // Not counting empty cells at the end.
  size_t width() const;
};

// A place in the text. Copies go on independently.
class CsvReader {
 public:
  explicit CsvReader(std::string_view text) : rest_(text) {}

  bool done() const { return rest_.empty(); }
  int64_t line() const { return line_; }

  // An error is about the row that starts on `row.line`, and leaves the place undefined.
  absl::Status Read(char separator, CsvRow& row);
  // Whatever quotes it holds.
  void SkipLine();

 private:
  absl::StatusOr<std::string_view> ReadQuoted(CsvRow& row);
  std::string_view ReadPlain(char separator);

  std::string_view rest_;
  int64_t line_ = 1;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_READER_H_
