#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_LAZY_TABLE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_LAZY_TABLE_H_

#include <memory>

#include "core/data/formats/csv/table.h"
#include "core/data/formats/format.h"

namespace lockstep {

// Parses a source's files, in whichever table format, when that is first needed. A worker finds all
// that is derived from them ready, and never needs it.
class LazyTable {
 public:
  // `context` must outlive the result.
  static absl::StatusOr<LazyTable> Open(const FormatContext& context);

  const RowPlaces& places() const { return places_; }
  absl::StatusOr<const Table*> Get();

 private:
  explicit LazyTable(const FormatContext& context) : context_(context) {}

  absl::Status ReadCsv();
  absl::Status WriteJsonCells(ByteSink write) const;
  absl::Status WriteParquetCells(ByteSink write) const;

  const FormatContext& context_;
  std::string format_;
  RowPlaces places_;
  std::vector<InputFile> files_;
  std::shared_ptr<const Mapping> bytes_;  // What `table_` reads.
  std::unique_ptr<Table> table_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_LAZY_TABLE_H_
