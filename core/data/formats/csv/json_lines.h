#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_JSON_LINES_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_JSON_LINES_H_

#include "core/data/formats/csv/table.h"

namespace lockstep {

// Gives a file's text in UTF-8, by its index. The text need last only until the next call.
using ReadTableText = absl::FunctionRef<absl::StatusOr<std::string_view>(size_t file)>;

// Writes the files of `places`, which have an object on each line, in the form of cell_table.h. The
// columns are the keys, in the order in which they first appear.
absl::Status ConvertJsonLines(const RowPlaces& places, ReadTableText read, ByteSink write);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_JSON_LINES_H_
