#ifndef LOCKSTEP_OPS_LAYERS_LINEAR_H_
#define LOCKSTEP_OPS_LAYERS_LINEAR_H_

#include <string>

#include "core/model/layer.h"

namespace lockstep {

struct Projection {
  std::string prefix;  // Goes before "weight" and "bias" in the tensors' names.
  int64_t features = 0;
  bool bias = true;
  bool transposed = false;  // The weight is [in, out] rather than [out, in].
  std::string tie_to;       // The layer whose weight is shared, if any.
};

// Maps the last axis of `x`, as torch.nn.Linear does.
absl::StatusOr<ValueId> Project(LayerContext& layer, ValueId x, const Projection& to);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_LINEAR_H_
