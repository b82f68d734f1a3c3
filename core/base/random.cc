#include "core/base/random.h"

#include <random>

namespace lockstep {

uint64_t FreshNonce() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

}  // namespace lockstep
