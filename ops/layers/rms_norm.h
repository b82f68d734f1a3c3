#ifndef LOCKSTEP_OPS_LAYERS_RMS_NORM_H_
#define LOCKSTEP_OPS_LAYERS_RMS_NORM_H_

#include <string>

#include "core/model/layer.h"

namespace lockstep {

struct RmsNorm {
  std::string prefix;  // Goes before "weight" in the tensor's name.
  Shape shape;         // Each run of so many elements is normalized.
  double eps = 0;
  double offset = 0;  // The scale is the weight plus this, and starts at 1.
  bool scales = true;
};

absl::StatusOr<ValueId> ApplyRmsNorm(LayerContext& layer, ValueId x, const RmsNorm& norm);

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_LAYERS_RMS_NORM_H_
