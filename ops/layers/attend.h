#ifndef LOCKSTEP_OPS_LAYERS_ATTEND_H_
#define LOCKSTEP_OPS_LAYERS_ATTEND_H_

#include <vector>

#include "core/model/layer.h"

namespace lockstep {

// Adds an attention op with the layer's `is_causal`, `dropout` and any `window` and `scale`, and
// the data's segment ids if it has them. `operands` are q, k and v, or one tensor that packs them.
absl::StatusOr<ValueId> ApplyAttention(LayerContext& layer, std::vector<ValueId> operands,
                                       int64_t heads, int64_t kv_heads);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_ATTEND_H_
