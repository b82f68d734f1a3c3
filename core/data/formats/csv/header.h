// The first step of InferCsvDialect, which is its only caller: where a table starts, what sets off
// its cells, and what its columns are called.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_HEADER_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_HEADER_H_

#include "core/data/formats/csv/dialect.h"

namespace lockstep {

// Fills in the separator, the header, the column names, the body and the notes about them.
absl::StatusOr<CsvDialect> InferCsvHeader(std::string_view text, const DataSource& source,
                                          const DataRecord* record);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_HEADER_H_
