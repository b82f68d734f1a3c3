// The instructions of backends/cuda/kernels/ptx.cuh, for the CPU. The layouts of the fragments are
// those of the PTX manual, which calls lane / 4 the group and lane % 4 the thread in the group.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_PTX_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_PTX_H_

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "tests/cuda/doubles/blocks.h"
#include "tests/cuda/doubles/machine.h"

namespace lockstep::cuda::ptx {

inline void CheckAlignment(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0)
    doubles::Breach("an instruction's address is misaligned");
}

struct PendingCopy {
  void* to;
  std::array<char, 16> bytes;
  size_t size;
};

inline std::vector<PendingCopy>& PendingCopies() {
  static std::array<std::vector<PendingCopy>, 1024> by_thread;
  return by_thread[doubles::place.thread.x];
}

// The target holds NaN until the thread waits for the copy.
template <int kBytes>
void StartCopy(void* to, const void* from, bool reads) {
  CheckAlignment(to, kBytes);
  PendingCopy& copy = PendingCopies().emplace_back(PendingCopy{to, {}, kBytes});
  if (reads) {
    CheckAlignment(from, kBytes);
    std::memcpy(copy.bytes.data(), from, kBytes);
  }
  std::memset(to, 0xFF, kBytes);
}

inline void FinishCopies() {
  for (const PendingCopy& copy : PendingCopies())
    std::memcpy(copy.to, copy.bytes.data(), copy.size);
  PendingCopies().clear();
}

template <bool kTransposed, typename Row>
std::array<uint32_t, 4> LoadMatrices(Row row) {
  const int lane = doubles::place.thread.x % 32;
  CheckAlignment(row(lane), 16);
  std::array<uint32_t, 4> words;
  for (int matrix = 0; matrix < 4; ++matrix) {
    if constexpr (kTransposed) {
      const auto half = [&](int r) -> uint32_t {
        return reinterpret_cast<const uint16_t*>(row(8 * matrix + r))[lane / 4];
      };
      words[matrix] = half(lane % 4 * 2) | half(lane % 4 * 2 + 1) << 16;
    } else {
      words[matrix] = reinterpret_cast<const uint32_t*>(row(8 * matrix + lane / 4))[lane % 4];
    }
  }
  return words;
}

// An mma instruction whose words hold kPerWord numbers each. number(word, i) is the ith of them.
template <int kPerWord, typename Number>
void Multiply(const std::array<uint32_t, 4>& a, const std::array<uint32_t, 2>& b,
              std::array<float, 4>& c, Number number) {
  constexpr int kDepth = 8 * kPerWord;
  static std::array<std::array<float, kDepth>, 16> left;
  static std::array<std::array<float, 8>, kDepth> right;
  static std::array<std::array<float, 8>, 16> product;
  static int arrived = 0;
  const int group = doubles::place.thread.x % 32 / 4;
  const int thread = doubles::place.thread.x % 4;
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < kPerWord; ++i) {
      const int depth = (4 * half + thread) * kPerWord + i;
      left[group][depth] = number(a[2 * half], i);
      left[group + 8][depth] = number(a[2 * half + 1], i);
      right[depth][group] = number(b[half], i);
    }
  }
  // The last lane to arrive multiplies. By then all have read the product before this one.
  if (++arrived == 32) {
    arrived = 0;
    for (int row = 0; row < 16; ++row) {
      std::array<float, 8> sums{};
      for (int depth = 0; depth < kDepth; ++depth) {
        for (int column = 0; column < 8; ++column)
          sums[column] += left[row][depth] * right[depth][column];
      }
      product[row] = sums;
    }
  }
  doubles::WarpBarrier();
  for (int i = 0; i < 4; ++i) c[i] += product[group + i / 2 * 8][2 * thread + i % 2];
}

inline void MultiplyBf16(const std::array<uint32_t, 4>& a, uint32_t b0, uint32_t b1,
                         std::array<float, 4>& c) {
  Multiply<2>(a, {b0, b1}, c,
              [](uint32_t word, int i) { return std::bit_cast<float>(word >> 16 * i << 16); });
}

inline void MultiplyTf32(const std::array<uint32_t, 4>& a, uint32_t b0, uint32_t b1,
                         std::array<float, 4>& c) {
  Multiply<1>(a, {b0, b1}, c,
              [](uint32_t word, int) { return std::bit_cast<float>(word >> 13 << 13); });
}

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace lockstep::cuda::ptx

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_PTX_H_
