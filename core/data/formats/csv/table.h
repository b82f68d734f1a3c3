// A CSV file as a header with rows under it.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_

#include <map>

#include "absl/functional/function_ref.h"
#include "core/base/attrs.h"
#include "core/data/formats/csv/reader.h"

namespace lockstep {

inline constexpr int64_t kMaxCsvHeaderLine = 100;

// Every error starts with the file and the line.
class CsvTable {
 public:
  // The header, and the separator, are those that give the most of the `wanted` names. That also
  // passes over a title. `text` is UTF-8, and must outlive the table.
  static absl::StatusOr<CsvTable> Open(std::string_view text, std::string path,
                                       const Strings& wanted);

  const std::string& path() const { return path_; }
  char separator() const { return separator_; }
  int64_t header_line() const { return header_line_; }
  const Strings& names() const { return names_; }

  // By the exact name, else by a LooseName. NOT_FOUND if there is none.
  absl::StatusOr<size_t> Find(const std::string& name) const;
  // Refuses a column that is named twice.
  absl::StatusOr<std::vector<size_t>> FindAll(const Strings& names) const;

  // Passes over blank rows and repeats of the header. The others have a cell for each name. An
  // error from `use` ends it. `empty_row` gets the first row of mere separators that has others
  // after it.
  absl::Status ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use,
                          int64_t* empty_row = nullptr) const;

  // "sales.csv:7: column 'price'"
  std::string Locate(int64_t line, size_t column) const;
  std::string LocateHeader(size_t column) const { return Locate(header_line_, column); }
  // Refuses text that could not be saved or shown.
  absl::Status CheckText(std::string_view text, int64_t line, size_t column) const;

 private:
  CsvTable(std::string path, std::string_view text) : path_(std::move(path)), body_(text) {}
  std::string Locate(int64_t line) const;
  absl::Status CheckWidth(const CsvRow& row) const;

  std::string path_;
  CsvReader body_;
  char separator_ = ',';
  int64_t header_line_ = 0;
  Strings names_;
  std::multimap<std::string, size_t> by_loose_name_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_
