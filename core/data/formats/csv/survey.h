#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_SURVEY_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_SURVEY_H_

#include "core/data/data_record.h"
#include "core/data/formats/csv/table.h"

namespace lockstep {

// Reads a training file to tell its columns of numbers from those of text. Fills in the record's
// features, text and target columns, and class names, and what else it keeps about the file.
absl::StatusOr<DataRecord> SurveyTable(const Table& table, Strings& notes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_SURVEY_H_
