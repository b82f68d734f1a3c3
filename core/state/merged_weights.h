#ifndef LOCKSTEP_CORE_STATE_MERGED_WEIGHTS_H_
#define LOCKSTEP_CORE_STATE_MERGED_WEIGHTS_H_

#include "core/model/model.h"
#include "core/state/tensor_source.h"

namespace lockstep {

// Gives the weights of a model without adapters that computes what `model` does. `weights` are as
// from MatchWeights. An adapted module's weight becomes W + scaling B A in float32, computed as it
// is read, and only the adapter that was used last stays in memory.
//
// A weight that an adapted module shares is untied: the result has it under each of its names.
TensorSources MergeAdapters(const Model& model, double scaling, TensorSources weights);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_MERGED_WEIGHTS_H_
