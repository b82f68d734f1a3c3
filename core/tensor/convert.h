#ifndef LOCKSTEP_CORE_TENSOR_CONVERT_H_
#define LOCKSTEP_CORE_TENSOR_CONVERT_H_

#include <cstdint>
#include <span>

#include "core/tensor/tensor_spec.h"

namespace lockstep {

// Fills `out` from the elements of `view` that start at `first`, whatever their stored type and
// byte order. T is float, double, int32_t or int64_t, and the values must fit in it.
template <typename T>
void ReadElements(const TensorView& view, int64_t first, std::span<T> out);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TENSOR_CONVERT_H_
