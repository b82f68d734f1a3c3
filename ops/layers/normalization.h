#ifndef LOCKSTEP_OPS_LAYERS_NORMALIZATION_H_
#define LOCKSTEP_OPS_LAYERS_NORMALIZATION_H_

#include <vector>

#include "core/model/layer.h"

namespace lockstep {

// Applies the op batch_norm, with these inputs and attributes, to the rows of all ranks if the
// layer spans them. `state` is empty, or else the running mean, variance and counter, which each
// step then updates by the layer's `momentum`.
absl::StatusOr<ValueId> NormalizeOverBatch(LayerContext& layer, std::vector<ValueId> inputs,
                                           const Attrs& attrs, const std::vector<ValueId>& state);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_NORMALIZATION_H_
