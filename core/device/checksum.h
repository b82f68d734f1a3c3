#ifndef LOCKSTEP_CORE_DEVICE_CHECKSUM_H_
#define LOCKSTEP_CORE_DEVICE_CHECKSUM_H_

#include <cstddef>
#include <cstdint>

namespace lockstep {

// Computes on the host what Stream::Checksum computes on a device: the sum of w[i] * (2i + 1)
// modulo 2^64, over the little-endian 32-bit words w. The last word is padded with zeros. A change
// to any one word changes the sum, and a device can add the terms in any order.
uint64_t Checksum(const void* data, size_t bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_CHECKSUM_H_
