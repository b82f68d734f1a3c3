// A model's weights arena in host memory: drawing it, reading it from a file, naming its parts.

#ifndef LOCKSTEP_CORE_STATE_WEIGHTS_H_
#define LOCKSTEP_CORE_STATE_WEIGHTS_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/state/state_layout.h"
#include "core/tensor/safetensors.h"

namespace lockstep {

using HostWeights = std::vector<char>;

HostWeights DrawWeights(const Model& model, const StateLayout& layout, uint64_t seed);

// The safetensors `file` must hold exactly the model's tensors, with finite values.
absl::StatusOr<HostWeights> ParseWeights(const Model& model, const StateLayout& layout,
                                         std::string_view file);

// The same for tensors from anywhere. Those that `drawn` names come from the seed instead. `advice`
// ends the message about a mismatch.
struct ReadOptions {
  Strings drawn;
  uint64_t seed = 0;
  std::string advice;
};
absl::StatusOr<HostWeights> ReadWeights(const Model& model, const StateLayout& layout,
                                        NamedTensors stored, const ReadOptions& options);

// The model's tensors, as views into an arena that starts with the weights. Refuses values that are
// not finite.
absl::StatusOr<NamedTensors> NameWeights(const Model& model, const StateLayout& layout,
                                         std::span<const char> weights);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_WEIGHTS_H_
