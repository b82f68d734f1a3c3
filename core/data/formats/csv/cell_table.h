// The form that JSON Lines and Parquet files are first written in, so that each is parsed once.
//
// A row is its line, as RowPlaces counts them, and then its cells. Each cell follows a kCellStart,
// and the row ends with a kRowEnd. UTF-8 has neither byte. A missing value is an empty cell, which
// may be left off at the end of a row. The rows are followed by a JSON array that has an object for
// each column, with these keys:
//   name
//   is_index     true if it is pandas' index.
//   labels       The names of its classes, by number, if the file has them. The cells hold names.
//   unreadable   What it holds other than single numbers or texts, as in "a list", and the `line`.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_CELL_TABLE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_CELL_TABLE_H_

#include <memory>

#include "core/data/formats/csv/table.h"

namespace lockstep {

inline constexpr char kCellStart = '\xFF';
inline constexpr char kRowEnd = '\xFE';

// `bytes` and `source` must outlive the table. As in CSV, spaces around a cell do not count, except
// in the source's columns of text.
absl::StatusOr<std::unique_ptr<Table>> OpenCellTable(std::string_view bytes,
                                                     const DataSource& source, RowPlaces places);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_CELL_TABLE_H_
