#ifndef LOCKSTEP_CORE_MODEL_OPTIMIZER_H_
#define LOCKSTEP_CORE_MODEL_OPTIMIZER_H_

#include <functional>
#include <string>
#include <string_view>

#include "core/base/params.h"
#include "core/model/step_scalars.h"

namespace lockstep {

// The registry's entry for an optimizer. Its `params` include `lr` and `weight_decay`.
struct OptimizerDef {
  static constexpr std::string_view kKind = "optimizer";

  Params params;
  // (weights, gradient, StepScalars, state...) -> (weights, state...), elementwise and in place.
  std::string op;
  // Checks that the settings fit together, and returns the names of the state tensors, which start
  // as zeros.
  std::function<absl::StatusOr<Strings>(const Attrs&)> state;
  // Optional. Like `op`, with a last output of two int32: the running checksum's terms for the
  // weights and the state as it reads them, and as it writes them. Element i of each is word
  // `first` + i of its array, where `first` is an attribute. If a device has no kernel for this op,
  // the checksum costs two more passes over the state in each step.
  std::string checksumming_op;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_OPTIMIZER_H_
