// What every device's dropout kernel shares, so that all draw the same masks.

#ifndef LOCKSTEP_OPS_DROPOUT_H_
#define LOCKSTEP_OPS_DROPOUT_H_

#include <cstdint>

#include "core/base/random.h"
#include "core/model/draw_position.h"

namespace lockstep {

// Returns the RandomWord key for the `sample`th sample of the micro-batch.
constexpr uint64_t DropoutKey(const DrawPosition& position, uint64_t layer, uint64_t sample) {
  const uint64_t step_key = Derive(KeyFor(position.seed, Purpose::kLayerDraws), position.step);
  return Derive(Derive(step_key, layer), position.first_sample + sample);
}

// An element is kept if the top 31 of its random bits are at least this.
constexpr uint32_t DropoutThreshold(double p) { return static_cast<uint32_t>(p * 0x1p31); }

constexpr float DropoutScale(double p) { return p < 1 ? static_cast<float>(1 / (1 - p)) : 0; }

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_DROPOUT_H_
