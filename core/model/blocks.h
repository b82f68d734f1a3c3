// Blocks of layers that are repeated.

#ifndef LOCKSTEP_CORE_MODEL_BLOCKS_H_
#define LOCKSTEP_CORE_MODEL_BLOCKS_H_

#include <string>
#include <string_view>
#include <vector>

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

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_BLOCKS_H_
