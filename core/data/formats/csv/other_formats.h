#ifndef LOCKSTEP_CORE_DATA_FORMATS_CSV_OTHER_FORMATS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_CSV_OTHER_FORMATS_H_

#include <string_view>

#include "core/base/status.h"

namespace lockstep {

// Refuses a file in one of the other formats that tables come in, such as Parquet or a workbook.
// The error names the format, and says how to read it.
absl::Status CheckIsNoOtherFormat(std::string_view bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_CSV_OTHER_FORMATS_H_
