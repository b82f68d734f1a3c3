#include "core/base/hash_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace lockstep {

uint64_t HashWithAvx2(const void* data, size_t bytes) { return XXH3_64bits(data, bytes); }

}  // namespace lockstep
