#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_SURVEY_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_SURVEY_H_

#include "core/data/data_record.h"

namespace lockstep {

// Reads a training file to tell its columns of numbers from those of text. Fills in the record's
// features, target columns and class names.
absl::StatusOr<DataRecord> SurveyCsv(std::string_view text, const DataSource& source,
                                     Strings& notes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_SURVEY_H_
