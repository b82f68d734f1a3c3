// Which columns of a table a job reads.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_COLUMNS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_COLUMNS_H_

#include <vector>

#include "core/data/data_record.h"
#include "core/data/formats/csv/table.h"

namespace lockstep {

// In these functions, `record` is the one by which the file is read. It is null for a training file
// from which the record is yet to be learned.

// The names of the columns that the file must have.
Strings RequiredColumns(const DataSource& source, const DataRecord* record);

struct UsedColumn {
  size_t index;
  bool is_target;
  bool is_categorical;  // Whether the job or the record says that it holds labels.
};

// Returns the features in the model's order, and then any targets. Columns of text are neither.
absl::StatusOr<std::vector<UsedColumn>> FindUsedColumns(const Table& table,
                                                        const DataRecord* record);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_COLUMNS_H_
