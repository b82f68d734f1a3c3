#include "core/device/checksum.h"

#include <cstring>

namespace lockstep {

uint64_t Checksum(const void* data, size_t bytes) {
  const auto* next = static_cast<const char*>(data);
  uint64_t sum = 0;
  uint64_t factor = 1;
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
