#ifndef LOCKSTEP_CORE_FILES_SCRATCH_FILE_H_
#define LOCKSTEP_CORE_FILES_SCRATCH_FILE_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "core/base/file.h"

namespace lockstep {

// Takes the next bytes of a file.
using ByteSink = absl::FunctionRef<absl::Status(std::string_view)>;

// Returns a file with no name that holds what `write` gives its sink. It lies on disk where it can.
absl::StatusOr<Fd> WriteScratchFile(absl::FunctionRef<absl::Status(ByteSink)> write);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_FILES_SCRATCH_FILE_H_
