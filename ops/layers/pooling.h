#ifndef LOCKSTEP_OPS_LAYERS_POOLING_H_
#define LOCKSTEP_OPS_LAYERS_POOLING_H_

#include "core/graph/graph.h"

namespace lockstep {

// Applies the op max_pool2d, and moves it in front of a ReLU that gave `x`.
absl::StatusOr<ValueId> ApplyMaxPool(Graph& graph, ValueId x, const Attrs& attrs);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_POOLING_H_
