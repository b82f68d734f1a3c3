#ifndef LOCKSTEP_CORE_BASE_HASH_AVX2_H_
#define LOCKSTEP_CORE_BASE_HASH_AVX2_H_

#include <cstddef>
#include <cstdint>

namespace lockstep {

// XXH3 for processors with AVX2. The prebuilt library is for any x86-64, and half as fast.
uint64_t HashWithAvx2(const void* data, size_t bytes);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_HASH_AVX2_H_
