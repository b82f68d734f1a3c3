// What the doubles of cuBLASLt and cuDNN share: rounding, address ranges and numbered handles.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_NUMBERS_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_NUMBERS_H_

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "tests/cuda/doubles/machine.h"

namespace lockstep::doubles {

// Bits after the binary point.
inline constexpr int kFp32Bits = 23;
inline constexpr int kTf32Bits = 10;
inline constexpr int kBf16Bits = 7;

// To nearest, ties to even.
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

// Leaves NaNs of either width.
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

// The live objects of one type. A handle is a number that is never given out again, so using a
// destroyed one is always a breach.
template <typename T>
class Handles {
 public:
  template <typename Handle>
  static void Create(Handle* handle, T object) {
    const std::lock_guard lock(Table().mutex);
    *handle = std::bit_cast<Handle>(++Table().last);
    Table().live[*handle] = std::make_shared<T>(std::move(object));
  }

  static std::shared_ptr<T> Find(const void* handle) {
    const std::lock_guard lock(Table().mutex);
    const auto found = Table().live.find(handle);
    if (found == Table().live.end()) Breach("a handle or descriptor is destroyed or never existed");
    return found->second;
  }

  static void Destroy(const void* handle) {
    if (handle == nullptr) return;
    const std::lock_guard lock(Table().mutex);
    if (Table().live.erase(handle) == 0) Breach("a handle or descriptor is destroyed twice");
  }

 private:
  struct State {
    std::mutex mutex;
    std::map<const void*, std::shared_ptr<T>> live;
    uintptr_t last = reinterpret_cast<uintptr_t>(this) << 16;  // Apart from other types' handles.
  };

  static State& Table() {
    static auto* const state = new State;
    return *state;
  }
};

}  // namespace lockstep::doubles

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_NUMBERS_H_
