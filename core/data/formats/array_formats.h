// The headers of the IDX and NumPy file formats.

#ifndef LOCKSTEP_CORE_DATA_FORMATS_ARRAY_FORMATS_H_
#define LOCKSTEP_CORE_DATA_FORMATS_ARRAY_FORMATS_H_

#include <string_view>

#include "core/tensor/tensor_spec.h"

namespace lockstep {

struct StoredArray {
  TensorView view;            // Points into the file, and is known to fit in it exactly.
  bool column_major = false;  // The first axis varies fastest.
  // Each element is a long double of 16 bytes, which `view` calls float64 but cannot read.
  bool is_extended = false;
};

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

absl::StatusOr<StoredArray> ParseIdx(std::string_view file);
absl::StatusOr<StoredArray> ParseNpy(std::string_view file);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DATA_FORMATS_ARRAY_FORMATS_H_
