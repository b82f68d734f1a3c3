// Everything that is guessed about the form of a CSV file. The code that reads the file follows the
// result and makes no guesses about its form. docs/data.md promises these guesses to users.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_DIALECT_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_DIALECT_H_

#include <string>
#include <string_view>
#include <vector>

#include "core/base/attrs.h"
#include "core/base/status.h"
#include "core/data/data_spec.h"

namespace lockstep {

// Lines count from 1, and columns from 0.
struct CsvDialect {
  char separator = ',';

  // Whatever stands above the header, such as a title or Excel's "sep=;", is not read.
  int64_t header_line = 0;
  Strings column_names;
  // The columns that have no name of their own, such as the index that pandas writes. Sorted.
  std::vector<size_t> unnamed_columns;

  // The byte of the text, and the line, at which the rows under the header start.
  size_t body_offset = 0;
  int64_t body_line = 0;
  // The line at which rows of totals start at the end of the table, or 0 if there are none.
  int64_t footer_line = 0;

  char decimal_mark = '.';
  // What settled the mark, worded for a message: "the job" or "'1,5' on line 7". It is empty if
  // nothing did, and the mark is then the one that usually goes with the separator.
  std::string decimal_evidence;
};

// The columns that the caller is going to read.
struct WantedColumns {
  Strings names;    // The header is recognized by these.
  Strings numeric;  // Those of `names` whose cells are numbers, and so may show the decimal mark.
};

// `text` is the whole of `source`'s file, in UTF-8. What `source.csv` sets is taken as given. Fails
// if the file has no header, or if a wanted name does not match a column of its own. Faults in the
// rows are left for the reader of the rows to report.
absl::StatusOr<CsvDialect> InferCsvDialect(std::string_view text, const DataSource& source,
                                           const WantedColumns& wanted);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_DIALECT_H_
