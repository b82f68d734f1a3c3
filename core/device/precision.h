#ifndef LOCKSTEP_CORE_DEVICE_PRECISION_H_
#define LOCKSTEP_CORE_DEVICE_PRECISION_H_

#include <array>
#include <cstddef>

namespace lockstep {

// The precision of the operands of matrix products and convolutions. Their sums, and all other
// values, stay float32.
enum class Precision { kFp32, kTf32, kBf16 };

inline constexpr std::array<const char*, 3> kPrecisionNames = {"fp32", "tf32", "bf16"};

constexpr const char* PrecisionName(Precision precision) {
  return kPrecisionNames[static_cast<size_t>(precision)];
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_PRECISION_H_
