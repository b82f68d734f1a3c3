// Blocks of layers that are repeated.

#ifndef LOCKSTEP_CORE_MODEL_BLOCKS_H_
#define LOCKSTEP_CORE_MODEL_BLOCKS_H_

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/text.h"
#include "core/model/model_spec.h"
#include "core/plugin/registry.h"

namespace lockstep {

// The name by which layers refer to the batch. Inside a block it means the block's input.
inline constexpr std::string_view kBatchName = "input";

inline constexpr int64_t kMaxLayers = 20'000;

// Expands the blocks into a flat list of layers. Every layer gets its full name, as in
// "<block>.<copy>.<layer>", and the full names of its inputs.
absl::StatusOr<std::vector<LayerSpec>> UnrollBlocks(const Registry& registry,
                                                    const std::vector<LayerSpec>& layers);

std::string DescribeLayer(const LayerSpec& layer);  // "layer 'head' (linear)"

// Checks that a layer's `name` is not among the keys of `earlier`, and that all its `inputs` are.
template <typename T>
absl::Status CheckLayerNames(const std::string& name, const Strings& inputs,
                             const std::map<std::string, T>& earlier, bool is_in_block) {
  if (earlier.contains(name)) {
    return Invalid("the name is taken by ", name == kBatchName ? "the batch" : "an earlier layer",
                   "; choose another");
  }
  for (const std::string& input : inputs) {
    if (earlier.contains(input)) continue;
    Strings known;
    known.reserve(earlier.size());
    for (const auto& entry : earlier) known.push_back(entry.first);
    return Invalid("its input '", input, "' is not an earlier layer",
                   is_in_block ? " of its block" : "", "; ", Suggest(input, known));
  }
  return absl::OkStatus();
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_BLOCKS_H_
