// A CSV file as named columns and rows.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_

#include <unordered_map>

#include "absl/functional/function_ref.h"
#include "core/base/attrs.h"
#include "core/data/formats/csv/dialect.h"
#include "core/data/formats/csv/reader.h"

namespace lockstep {

// Words the advice to give `source` a key: "set header: false". The inputs of a prediction have no
// place in the job file, so for them it is the command's option.
std::string AdviseKey(const DataSource& source, std::string_view key, std::string_view value);

// Reads a file as its dialect says. Every error starts with the file and the line.
class CsvTable {
 public:
  // `text` is the text that `dialect` describes, and `source` is its file. Both must outlive the
  // table.
  CsvTable(std::string_view text, const DataSource& source, CsvDialect dialect);

  const DataSource& source() const { return source_; }
  const std::string& path() const { return source_.path; }
  const CsvDialect& dialect() const { return dialect_; }
  int64_t header_line() const { return dialect_.header_line; }
  const Strings& names() const { return dialect_.column_names; }

  // Finds a column by its exact name, or else by its LooseName. NOT_FOUND if there is none.
  absl::StatusOr<size_t> Find(const std::string& name) const;
  // Finds a column for each name, and refuses two names for the same column.
  absl::StatusOr<std::vector<size_t>> FindAll(const Strings& names) const;

  // Calls `use` for each row that is neither blank nor a repeat of the header, and stops at its
  // first error. Each such row has a cell for every name. A footer is refused, unless the job drops
  // it. `empty_row_line` receives the line of the first row whose cells are all empty, provided
  // that a row with values follows it.
  absl::Status ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use,
                          int64_t* empty_row_line = nullptr) const;

  // "sales.csv:7: column 'price'"
  std::string Locate(int64_t line, size_t column) const;
  std::string LocateHeader(size_t column) const { return Locate(header_line(), column); }
  // The end of a message about a cell that is out of place on `line`. It is empty unless that line
  // is the first of a file that is said to have no header.
  std::string AdviseOnFirstRow(int64_t line) const;
  // Refuses text that is not UTF-8 or holds a NUL, because it could not be saved or shown.
  absl::Status CheckText(std::string_view text, int64_t line, size_t column) const;

 private:
  std::string Locate(int64_t line) const;
  absl::Status CheckWidth(const CsvRow& row) const;

  std::string_view text_;
  const DataSource& source_;
  CsvDialect dialect_;
  std::unordered_multimap<std::string, size_t> by_loose_name_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_
