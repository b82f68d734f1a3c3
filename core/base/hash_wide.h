#ifndef LOCKSTEP_CORE_BASE_HASH_WIDE_H_
#define LOCKSTEP_CORE_BASE_HASH_WIDE_H_

#include <cstddef>
#include <cstdint>

namespace lockstep {

// XXH3 with wide vectors. The prebuilt library is for any x86-64, and at most half as fast.
uint64_t HashWithAvx2(const void* data, size_t bytes);
uint64_t HashWithAvx512(const void* data, size_t bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_HASH_WIDE_H_
