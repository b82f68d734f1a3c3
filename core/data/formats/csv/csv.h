#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_H_

#include "core/data/formats/format.h"

namespace lockstep {

// Opens a source of the format csv, jsonl or parquet.
absl::StatusOr<Dataset> OpenTable(const FormatContext& context);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_H_
