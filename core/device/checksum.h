#ifndef LOCKSTEP_CORE_DEVICE_CHECKSUM_H_
#define LOCKSTEP_CORE_DEVICE_CHECKSUM_H_

#include <cstddef>
#include <cstdint>

namespace lockstep {

// What Stream::Checksum computes, on the host: the sum of w[i] * (2i + 1) modulo 2^64, over the
// little-endian 32-bit words w, the last padded with zeros. Any one changed word changes it, and
// a device can add its terms in any order.
uint64_t Checksum(const void* data, size_t bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_DEVICE_CHECKSUM_H_
