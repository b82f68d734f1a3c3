#ifndef LOCKSTEP_CORE_MODEL_DRAW_POSITION_H_
#define LOCKSTEP_CORE_MODEL_DRAW_POSITION_H_

#include <cstdint>

namespace lockstep {

// Random draws may depend only on this and on the layer. A graph sees it as int64 [3].
struct DrawPosition {
  uint64_t seed;
  uint64_t step;
  uint64_t first_sample;  // The micro-batch's offset in the global batch.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_DRAW_POSITION_H_
