// Blocks of layers that are repeated.

#ifndef LOCKSTEP_CORE_MODEL_BLOCKS_H_
#define LOCKSTEP_CORE_MODEL_BLOCKS_H_

#include <string>
#include <string_view>
#include <vector>

#include "core/model/model_spec.h"
#include "core/plugin/registry.h"

namespace lockstep {

// What layers call the batch, or inside a block the block's input.
inline constexpr std::string_view kBatchName = "input";

inline constexpr int64_t kMaxLayers = 20'000;

// The same model as a list with no blocks, in which every layer has its full name, as in
// "<block>.<copy>.<layer>", and the full names of its inputs.
absl::StatusOr<std::vector<LayerSpec>> UnrollBlocks(const Registry& registry,
                                                    const std::vector<LayerSpec>& layers);

std::string DescribeLayer(const LayerSpec& layer);  // "layer 'head' (linear)"

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_BLOCKS_H_
