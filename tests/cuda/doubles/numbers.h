// Floating-point numbers of the widths that the doubles compute in.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_NUMBERS_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_NUMBERS_H_

#include <bit>
#include <cmath>
#include <cstdint>

namespace lockstep::doubles {

// Bits after the binary point.
inline constexpr int kFp32Bits = 23;
inline constexpr int kTf32Bits = 10;
inline constexpr int kBf16Bits = 7;

// Rounds to the nearest value with `bits` fraction bits, with ties to even.
inline float Round(float x, int bits) {
  if (bits == kFp32Bits || std::isnan(x)) return x;
  const uint32_t ulp = 1U << (kFp32Bits - bits);
  const auto word = std::bit_cast<uint32_t>(x);
  return std::bit_cast<float>((word + ulp / 2 - ((word & ulp) != 0 ? 0 : 1)) & ~(ulp - 1));
}

inline float Load(const void* data, int64_t i, bool bf16) {
  if (!bf16) return static_cast<const float*>(data)[i];
  return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[i]} << 16);
}

inline void Store(void* data, int64_t i, bool bf16, float x) {
  if (bf16) {
    static_cast<uint16_t*>(data)[i] = std::bit_cast<uint32_t>(Round(x, kBf16Bits)) >> 16;
  } else {
    static_cast<float*>(data)[i] = x;
  }
}

}  // namespace lockstep::doubles

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_NUMBERS_H_
