// A file of any table format as named columns and rows of text cells.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_

#include <unordered_map>

#include "absl/functional/function_ref.h"
#include "core/base/attrs.h"
#include "core/data/data_spec.h"
#include "core/data/formats/csv/reader.h"

namespace lockstep {

// Words the advice to give `source` a key: "set header: false". The inputs of a prediction have no
// place in the job file, so for them it is the command's option.
std::string AdviseKey(const DataSource& source, std::string_view key, std::string_view value);

// Whether the name is none, or one that pandas makes up for its index.
bool IsIndexName(std::string_view name);

// Words where a row is. A row's `line` holds the index of its file from bit kFileShift up. The bits
// below count the file's lines, or a Parquet file's rows, from 1. Line 0 is the file as a whole.
struct RowPlaces {
  static constexpr int kFileShift = 32;

  Strings paths;
  bool counts_rows = false;

  std::string Locate(int64_t line) const;  // "sales.csv:7"
  std::string Name(int64_t line) const;    // "line 7", for the middle of a message.
};

// Every error starts with the file and the line.
class Table {
 public:
  struct DecimalMark {
    char mark;
    std::string evidence;  // As in CsvDialect.
  };

  virtual ~Table() = default;

  const DataSource& source() const { return source_; }
  const std::string& path() const { return source_.path; }
  const RowPlaces& places() const { return places_; }
  int64_t header_line() const { return header_line_; }
  const Strings& names() const { return names_; }

  // Finds a column by its exact name, or else by its LooseName. NOT_FOUND if there is none. If
  // it `is_read`, it must also pass CheckIsReadable.
  absl::StatusOr<size_t> Find(const std::string& name, bool is_read = false) const;
  // Finds a column for each name, and refuses two names for the same column.
  absl::StatusOr<std::vector<size_t>> FindAll(const Strings& names, bool are_read = false) const;

  // Calls `use` for each sample's row, and stops at its first error. Each such row has a cell for
  // every name. `empty_row_line` receives the line of the first row that is passed over because all
  // its cells are empty, provided that a row with values follows it.
  virtual absl::Status ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use,
                                  int64_t* empty_row_line) const = 0;
  absl::Status ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use) const {
    return ForEachRow(use, nullptr);
  }

  virtual bool has_header() const { return true; }
  // Is empty if the format has numbers of its own, which have no local spellings.
  virtual std::optional<DecimalMark> decimal_mark() const { return std::nullopt; }
  // Whether the column only numbers or names the rows, and is no feature unless the job says so.
  virtual bool IsIndex(size_t column) const { return IsIndexName(names_[column]); }
  // The classes that the file itself declares for a column, by their numbers.
  virtual Strings DeclaredLabels(size_t /*column*/) const { return {}; }
  // Refuses a column that holds more than single numbers or texts.
  virtual absl::Status CheckIsReadable(size_t /*column*/) const { return absl::OkStatus(); }

  // "sales.csv:7: column 'price'"
  std::string Locate(int64_t line, size_t column) const;
  std::string LocateHeader(size_t column) const { return Locate(header_line(), column); }
  // The end of a message about a cell that is out of place on `line`. It is empty unless that line
  // is the first of a file that is said to have no header.
  std::string AdviseOnFirstRow(int64_t line) const;
  // Refuses text that is not UTF-8 or holds a NUL, because it could not be saved or shown.
  absl::Status CheckText(std::string_view text, int64_t line, size_t column) const;

 protected:
  // `source` must outlive the table.
  Table(const DataSource& source, RowPlaces places, Strings names, int64_t header_line);

 private:
  const DataSource& source_;
  RowPlaces places_;
  Strings names_;
  int64_t header_line_;
  std::unordered_multimap<std::string, size_t> by_loose_name_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_TABLE_H_
