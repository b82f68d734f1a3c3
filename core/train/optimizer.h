// The commit: the only part of a step that changes lasting state.

#ifndef LOCKSTEP_CORE_TRAIN_OPTIMIZER_H_
#define LOCKSTEP_CORE_TRAIN_OPTIMIZER_H_

#include <functional>
#include <string>
#include <string_view>

#include "core/base/params.h"
#include "core/train/state_layout.h"
#include "core/train/step_scalars.h"

namespace lockstep {

// The registry's entry for an optimizer. Its `params` include `lr` and `weight_decay`.
struct OptimizerDef {
  static constexpr std::string_view kKind = "optimizer";

  Params params;
  // (weights, gradient, StepScalars, state...) -> (weights, state...), elementwise and in place.
  std::string op;
  // Checks how the settings go together, and names the state tensors, which start as zeros.
  std::function<absl::StatusOr<Strings>(const Attrs&)> state;
};

struct CommitGraph {
  Graph graph;  // Reads StepScalars at kScalarsPort; runs the optimizer and the state updates.
  double lr;    // Before the schedule.
  Strings state_names;
};

// `model` must train at least one variable.
absl::StatusOr<CommitGraph> BuildCommitGraph(const Job& job, const Model& model,
                                             const StateLayout& layout);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_OPTIMIZER_H_
