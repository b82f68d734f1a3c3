// Converts between the two layouts of an activation. Each layer asks for the layout that it needs,
// so a sequence of convolutions and pools converts only at its ends.

#ifndef LOCKSTEP_OPS_LAYERS_LAYOUT_H_
#define LOCKSTEP_OPS_LAYERS_LAYOUT_H_

#include <vector>

#include "core/model/layer.h"

namespace lockstep {

// Reads an axis number as PyTorch does: 0 is the batch, and negative ones count from the end.
absl::StatusOr<int64_t> SampleAxis(const LayerContext& layer, std::string_view key);

// Returns the activation with its elements in the order that the user, and PyTorch, see.
absl::StatusOr<ValueId> ToVisibleOrder(Graph& graph, Activation activation);

// Returns the activation as [N, ..., C]. It must have at least two axes.
absl::StatusOr<ValueId> ToChannelsLast(Graph& graph, Activation activation);

// Returns a layer's inputs in one layout, which is channels-last if any input is. The inputs must
// have the same number of axes.
absl::StatusOr<std::vector<Activation>> ToCommonLayout(const LayerContext& layer);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_LAYOUT_H_
