// The safetensors format: a JSON table of contents, then the tensors' bytes.

#ifndef LOCKSTEP_CORE_TENSOR_SAFETENSORS_H_
#define LOCKSTEP_CORE_TENSOR_SAFETENSORS_H_

#include <map>
#include <string>
#include <string_view>

#include "core/tensor/tensor_spec.h"

namespace lockstep {

using NamedTensors = std::map<std::string, TensorView>;

// The views point into `file`.
absl::StatusOr<NamedTensors> ParseSafetensors(std::string_view file);

// Equal tensors give equal bytes.
std::string SerializeSafetensors(const NamedTensors& tensors);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TENSOR_SAFETENSORS_H_
