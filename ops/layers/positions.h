#ifndef LOCKSTEP_OPS_LAYERS_POSITIONS_H_
#define LOCKSTEP_OPS_LAYERS_POSITIONS_H_

#include "core/model/layer.h"

namespace lockstep {

inline constexpr int64_t kWidestRotatedHead = 1 << 16;

// Gives `theta` ^ (-2 i / head_dim) for each pair i, rounded as in transformers.
Floats RotaryFrequencies(int64_t head_dim, double theta);

// Turns each head of `x` [N, L, H D] by the data's position ids, or else by its place in the row.
absl::StatusOr<ValueId> Rotate(LayerContext& layer, ValueId x, const Floats& frequencies);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_POSITIONS_H_
