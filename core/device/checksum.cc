#include "core/device/checksum.h"

#include <cstring>

namespace lockstep {

// The bulk needs no multiplication. With n blocks, the sum of a lane's running sums counts the word
// of block b n - b times, from which the sum of b times that word follows.
uint64_t Checksum(const void* data, size_t bytes) {
  constexpr size_t kLanes = 4;
  using Words [[gnu::vector_size(kLanes * sizeof(uint32_t))]] = uint32_t;
  using Sums [[gnu::vector_size(kLanes * sizeof(uint64_t))]] = uint64_t;
  const auto* next = static_cast<const char*>(data);
  const uint64_t blocks = bytes / sizeof(Words);
  Sums sums = {};
  Sums sums_of_sums = {};
  for (; bytes >= sizeof(Words); bytes -= sizeof(Words), next += sizeof(Words)) {
    Words words;
    std::memcpy(&words, next, sizeof(words));
    sums += __builtin_convertvector(words, Sums);
    sums_of_sums += sums;
  }
  uint64_t sum = 0;
  for (size_t lane = 0; lane < kLanes; ++lane)
    sum += (2 * lane + 1) * sums[lane] + 2 * kLanes * (blocks * sums[lane] - sums_of_sums[lane]);

  uint64_t factor = 2 * kLanes * blocks + 1;
  for (; bytes >= sizeof(uint32_t);
       bytes -= sizeof(uint32_t), next += sizeof(uint32_t), factor += 2) {
    uint32_t word = 0;
    std::memcpy(&word, next, sizeof(word));
    sum += word * factor;
  }
  uint32_t last = 0;
  if (bytes > 0) std::memcpy(&last, next, bytes);
  return sum + last * factor;
}

}  // namespace lockstep
