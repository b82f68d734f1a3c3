#ifndef LOCKSTEP_CORE_DATA_FORMATS_FILE_PATTERN_H_
#define LOCKSTEP_CORE_DATA_FORMATS_FILE_PATTERN_H_

#include <string>

#include "core/files/scratch_file.h"

namespace lockstep {

// Gives `add` the path itself, or each file that matches it as a glob, in sorted order.
absl::Status ListFiles(const std::string& pattern, ByteSink add);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_FILE_PATTERN_H_
