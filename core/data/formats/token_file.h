// The token files of nanoGPT, which are bare uint16, and of llm.c, which have a header.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_TOKEN_FILE_H_
#define LOCKSTEP_CORE_DATA_FORMATS_TOKEN_FILE_H_

#include <string_view>

#include "core/tensor/tensor_spec.h"

namespace lockstep {

inline constexpr size_t kTokenHeadBytes = 4096;

// `head` has at least the first kTokenHeadBytes of a file that has `file_bytes` in all, or else the
// whole file. Gives a vector of kU16 or kU32 whose data starts in the head.
absl::StatusOr<TensorView> ParseTokenFile(std::string_view head, size_t file_bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_TOKEN_FILE_H_
