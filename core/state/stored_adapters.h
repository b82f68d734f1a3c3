#ifndef LOCKSTEP_CORE_STATE_STORED_ADAPTERS_H_
#define LOCKSTEP_CORE_STATE_STORED_ADAPTERS_H_

#include <optional>
#include <string>

#include "core/state/weights.h"

namespace lockstep {

// The trained adapters that a job starts from, if any. They are never dropped, and never made to
// compute anything other than what they were trained to.
struct StoredAdapters {
  // Completes `weights`, which hold the base model, for MatchWeights. It lists in `drawn` the
  // adapters that are new.
  absl::Status AddTo(const Model& model, const std::optional<LoraSpec>& lora,
                     TensorSources& weights, Strings& drawn) const;

  // Gives a note for the user if `model` has both these adapters and new ones.
  std::optional<std::string> DescribeNewOnes(const Model& model) const;

  std::string path;       // Of their file.
  TensorSources tensors;  // All that a PEFT folder holds, or a run's matrices.
  bool are_from_peft = false;
  std::string scaling;  // What a run's file has as kLoraScaling.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_STORED_ADAPTERS_H_
