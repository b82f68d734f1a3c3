// Changes between the two layouts of an activation. Layers ask for the one that they need, so a
// run of convolutions and pools changes it only at its ends.

#ifndef LOCKSTEP_OPS_LAYERS_LAYOUT_H_
#define LOCKSTEP_OPS_LAYERS_LAYOUT_H_

#include <vector>

#include "core/model/layer.h"

namespace lockstep {

// Reads an axis number as PyTorch does: 0 is the batch, and negative ones count from the end.
absl::StatusOr<int64_t> SampleAxis(const LayerContext& layer, std::string_view key);

// The elements in the order that the user, and PyTorch, see.
absl::StatusOr<ValueId> ToVisibleOrder(Graph& graph, Activation activation);

// [N, ..., C]. The activation must have at least two axes.
absl::StatusOr<ValueId> ToChannelsLast(Graph& graph, Activation activation);

// A layer's inputs, of equal rank, in one layout: channels-last if any of them is.
absl::StatusOr<std::vector<Activation>> ToCommonLayout(const LayerContext& layer);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_LAYOUT_H_
