// Stretches of memory that a caller hands to a double.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_RANGE_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_RANGE_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "tests/cuda/doubles/machine.h"

namespace lockstep::doubles {

// Fills the memory with bytes that read as NaN in every floating-point type.
inline void Scribble(void* data, size_t bytes) {
  if (bytes > 0) std::memset(data, 0xff, bytes);
}

struct Range {
  const void* data = nullptr;
  size_t bytes = 0;

  uintptr_t Address() const { return reinterpret_cast<uintptr_t>(data); }

  bool Overlaps(const Range& other) const {
    return bytes > 0 && other.bytes > 0 && Address() < other.Address() + other.bytes &&
           other.Address() < Address() + bytes;
  }

  void CheckOnDevice(const std::string& name, size_t alignment) const {
    if (bytes == 0) return;
    if (!IsDeviceMemory(data, bytes)) Breach(name + " does not lie in one device allocation");
    if (Address() % alignment != 0) {
      Breach(name + " is not aligned to " + std::to_string(alignment) + " bytes");
    }
  }
};

}  // namespace lockstep::doubles

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_RANGE_H_
