#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_H_

#include "core/data/formats/format.h"

namespace lockstep {

absl::StatusOr<Dataset> OpenCsv(const FormatContext& context);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_CSV_H_
