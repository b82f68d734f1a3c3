#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_VALUES_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_VALUES_H_

#include "core/data/data_record.h"
#include "core/data/formats/csv/dialect.h"
#include "core/files/input_files.h"

namespace lockstep {

// The record's features, then its targets if `source` has any.
WantedColumns ColumnsToRead(const DataSource& source, const DataRecord& record);

// Reads `source`'s text by the record's columns, and gives the sink one row of float64 at a time:
// its line, a value for each feature, then any targets. A class or a category is its index. A
// category that the record lacks is -1, and a missing number that is to be filled is NaN.
absl::Status WriteCsvValues(std::string_view text, const DataSource& source,
                            const DataRecord& record, Strings& notes, ByteSink write);

// Gives the sink each row's cell of the id column. NOT_FOUND if the file has none.
absl::Status WriteCsvIds(std::string_view text, const DataSource& source, const DataRecord& record,
                         ByteSink write);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_VALUES_H_
