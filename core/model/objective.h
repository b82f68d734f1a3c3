// What follows a model's output: its loss, an evaluation's tallies, and training's gradients.

#ifndef LOCKSTEP_CORE_MODEL_OBJECTIVE_H_
#define LOCKSTEP_CORE_MODEL_OBJECTIVE_H_

#include "core/model/model.h"

namespace lockstep {

// `model` must have its output.
absl::Status AddObjective(Model& model, const ModelSpec& spec, const Component& loss,
                          const ModelData& data, Mode mode);

// Buckets and batches are plain memory whose type is fixed, so a plugin's value of another type
// would be read as that one.
absl::Status CheckType(const Graph& graph, ValueId value, DType needed, std::string_view what);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_OBJECTIVE_H_
