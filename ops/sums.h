// The projection op's signs, for every back end's kernel.

#ifndef LOCKSTEP_OPS_SUMS_H_
#define LOCKSTEP_OPS_SUMS_H_

#include <cstdint>

#include "core/base/random.h"

namespace lockstep {

// The signs repeat with this period. It is a multiple of every vector width, and seldom lines up
// with a tensor's rows.
inline constexpr int64_t kSignPeriod = 16 * 127;

// Returns the sign for the element at `offset` in its piece.
constexpr double ProjectionSign(int64_t offset) {
  return Derive(0, offset % kSignPeriod) % 2 == 0 ? 1 : -1;
}

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_SUMS_H_
