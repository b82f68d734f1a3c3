// The projection op's signs, for every back end's kernel.

#ifndef LOCKSTEP_OPS_SUMS_H_
#define LOCKSTEP_OPS_SUMS_H_

#include <cstdint>

#include "core/base/random.h"

namespace lockstep {

// A multiple of every vector width, that tensors' rows seldom share a period with.
inline constexpr int64_t kSignPeriod = 16 * 127;

// For the element at `offset` in its piece.
constexpr double ProjectionSign(int64_t offset) {
  return Derive(0, offset % kSignPeriod) % 2 == 0 ? 1 : -1;
}

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_SUMS_H_
