// This file is compiled once for each instruction set.

#include "core/base/hash_wide.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace lockstep {

#ifdef __AVX512F__
uint64_t HashWithAvx512(const void* data, size_t bytes) { return XXH3_64bits(data, bytes); }
#else
uint64_t HashWithAvx2(const void* data, size_t bytes) { return XXH3_64bits(data, bytes); }
#endif

}  // namespace lockstep
