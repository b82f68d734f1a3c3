// The headers of the IDX and NumPy file formats.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_ARRAY_FORMATS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_ARRAY_FORMATS_H_

#include <string_view>

#include "core/tensor/tensor_spec.h"

namespace lockstep {

struct StoredArray {
  TensorView view;            // Its data starts in the head, and ends exactly with the file.
  bool column_major = false;  // The first axis varies fastest.
  // Each element is a long double of 16 bytes, which `view` calls float64 but cannot read.
  bool is_extended = false;
};

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// A header must lie within this many bytes. NumPy itself reads none of over 10,000.
inline constexpr size_t kArrayHeadBytes = 128 << 10;

// `head` is the start of a file that has `file_bytes` in all.
absl::StatusOr<StoredArray> ParseIdx(std::string_view head, size_t file_bytes);
absl::StatusOr<StoredArray> ParseNpy(std::string_view head, size_t file_bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_ARRAY_FORMATS_H_
