#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_TABLE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_TABLE_H_

#include "core/data/formats/csv/dialect.h"
#include "core/data/formats/csv/table.h"

namespace lockstep {

// Reads a CSV file as its dialect says.
class CsvTable : public Table {
 public:
  // `text` is the text that `dialect` describes, and `source` is its file. Both must outlive the
  // table.
  CsvTable(std::string_view text, const DataSource& source, CsvDialect dialect);

  const CsvDialect& dialect() const { return dialect_; }

  // Passes over blank rows and repeats of the header. A footer is refused, unless the job drops it.
  absl::Status ForEachRow(absl::FunctionRef<absl::Status(const CsvRow&)> use,
                          int64_t* empty_row_line) const override;
  using Table::ForEachRow;

  bool has_header() const override { return dialect_.has_header; }
  std::optional<DecimalMark> decimal_mark() const override {
    return DecimalMark{dialect_.decimal_mark, dialect_.decimal_evidence};
  }

 private:
  absl::Status CheckWidth(const CsvRow& row) const;

  std::string_view text_;
  CsvDialect dialect_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_TABLE_H_
