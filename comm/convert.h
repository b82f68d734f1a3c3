// Moves floats into and out of the type in which they are summed.

#ifndef LOCKSTEP_COMM_CONVERT_H_
#define LOCKSTEP_COMM_CONVERT_H_

#include "core/tensor/tensor_spec.h"

namespace lockstep::comm {

// 16-bit floats are summed in float32, and so rounded only once.
constexpr DType SummedType(DType dtype) { return dtype == DType::kF64 ? dtype : DType::kF32; }

// In both, `dtype` is the type outside the sum. Widen takes only the 16-bit ones.
void Widen(DType dtype, const char* values, int64_t count, char* addends);
void Narrow(DType dtype, const char* sums, int64_t count, int divisor, char* values);

}  // namespace lockstep::comm

#endif  // LOCKSTEP_COMM_CONVERT_H_
