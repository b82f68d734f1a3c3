// Everything that is guessed about the form of a CSV file. The code that reads the file follows the
// result and makes no guesses about its form. docs/data.md promises these guesses to users.
//
// No line that may be a sample is left out without a word: a guess that would do so either refuses
// the file and names the key that settles it, or adds a note.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_DIALECT_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_DIALECT_H_

#include <string>
#include <string_view>
#include <vector>

#include "core/base/attrs.h"
#include "core/base/status.h"
#include "core/data/data_record.h"
#include "core/data/data_spec.h"

namespace lockstep {

// Lines count from 1, and columns from 0.
struct CsvDialect {
  char separator = ',';

  bool has_header = true;
  // The header's line, or the first row's if there is no header. Whatever stands above it, such as
  // a title or Excel's "sep=;", is not read.
  int64_t header_line = 0;
  Strings column_names;
  bool skips_repeated_header = false;  // Whether a row that equals the header is no sample.

  // The byte of the text, and the line, at which the rows start.
  size_t body_offset = 0;
  int64_t body_line = 0;
  // The line at which rows of totals start at the end of the table, or 0 if there are none.
  int64_t footer_line = 0;

  char decimal_mark = '.';
  // What settled the mark, worded for a message: "the job" or "'1,5' on line 7". It is empty if
  // nothing did, and the mark is then the one that usually goes with the separator.
  std::string decimal_evidence;

  Strings notes;  // Tell the user which lines are not samples, and what unnamed columns stand for.
};

// `text` is the whole of `source`'s file, in UTF-8. What `source.csv` sets is taken as given.
// `record` names the columns to read, or is null if it is yet to be learned from this file. Fails
// if a required name does not match a column of its own, or if a sample would be taken for a header
// or a title. Faults in the rows are left for the reader of the rows to report.
absl::StatusOr<CsvDialect> InferCsvDialect(std::string_view text, const DataSource& source,
                                           const DataRecord* record);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_DIALECT_H_
