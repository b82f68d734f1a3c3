// transformers' `rope_scaling`, which stretches rotary positions over a longer context.

#ifndef LOCKSTEP_OPS_MODELS_ROPE_SCALING_H_
#define LOCKSTEP_OPS_MODELS_ROPE_SCALING_H_

#include "core/base/params.h"

namespace lockstep {

struct ScaledRotary {
  Floats frequencies;
  double gain = 1;  // It multiplies the queries and the keys.
};

Params RopeScalingParams();

// Reads `rope_theta`, `rope_scaling` and `max_position_embeddings`.
absl::StatusOr<ScaledRotary> ScaleRotary(const Attrs& config, int64_t head_dim);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_MODELS_ROPE_SCALING_H_
