#include "core/base/random.h"

#include <xxhash.h>

#include <random>

namespace lockstep {

uint64_t HashBytes(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

uint64_t FreshNonce() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

}  // namespace lockstep
