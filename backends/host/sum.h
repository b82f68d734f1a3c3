// The passes over memory that collectives make: sums, copies and the checksums that ride on them.

#ifndef LOCKSTEP_BACKENDS_HOST_SUM_H_
#define LOCKSTEP_BACKENDS_HOST_SUM_H_

#include <cstdint>
#include <span>

#include "core/tensor/tensor_spec.h"

namespace lockstep::host {

// Fletcher's checksum of 64-bit words, which is cheap enough to keep up with the caches. It depends
// on the width of the processor's vectors, so only ranks of one machine can compare it.
struct FletcherSums {
  uint64_t plain;     // Changes with any one word, and so with any one bit.
  uint64_t weighted;  // Changes also if words trade places.

  bool operator==(const FletcherSums&) const = default;
};

// Also copies the bytes to `copy`, unless that is null.
FletcherSums ChecksumOf(const char* data, size_t bytes, char* copy = nullptr);

// Each target = ((sources[0] + sources[1]) + ...), elementwise. A target may be one of the sources.
void Sum(DType dtype, std::span<const char* const> sources, int64_t count,
         std::span<char* const> targets);
inline void Sum(DType dtype, std::span<const char* const> sources, int64_t count, char* target) {
  Sum(dtype, sources, count, {&target, 1});
}

// Like Sum, and returns the checksum of the result. It sets read[i] to the checksum of the very
// values that it added from sources[i], for each i but `own`.
FletcherSums SumAndChecksum(DType dtype, std::span<const char* const> sources, int64_t count,
                            std::span<char* const> targets, size_t own,
                            std::span<FletcherSums> read);

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_SUM_H_
