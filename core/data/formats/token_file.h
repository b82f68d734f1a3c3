// The token files of nanoGPT, which are bare uint16, and of llm.c, which have a header.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_TOKEN_FILE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_TOKEN_FILE_H_

#include <string_view>

#include "core/tensor/tensor_spec.h"

namespace lockstep {

// Gives a vector of kU16 or kU32 that points into the file.
absl::StatusOr<TensorView> ParseTokenFile(std::string_view file);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_TOKEN_FILE_H_
