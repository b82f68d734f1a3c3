// The optimizer's state in a checkpoint: one file of whole tensors, or a file for each shard with
// its slices of them. A slice is flat, and is named as in `head.weight.exp_avg[0:65536]`.

#ifndef LOCKSTEP_CORE_STATE_OPTIMIZER_FILES_H_
#define LOCKSTEP_CORE_STATE_OPTIMIZER_FILES_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/state/shard_map.h"
#include "core/state/weights.h"

namespace lockstep {

inline constexpr std::string_view kOptimizerFilePrefix = "optimizer";

// If the model's file holds the weights' average, the optimizer's files hold the weights
// themselves, under their names with this ending.
inline constexpr const char* kUnaveraged = ".unaveraged";

struct OptimizerTensor {
  std::string name;
  TensorSpec spec;
  size_t offset;   // In the state arena.
  bool is_weight;  // See kUnaveraged.
};
std::vector<OptimizerTensor> ListOptimizerTensors(const Model& model, const StateLayout& layout);

// Gives those that are on every rank, which in a sharded job are only buffers.
TensorSources MirroredOptimizerTensors(const Model& model, const StateLayout& layout,
                                       const ArenaSource& arena);

std::string ShardFileName(const ShardMap& map, int shard);
TensorSources SlicesOfShard(const Model& model, const ShardMap& map, int shard,
                            const ArenaSource& arena);

// The tensors of all of a checkpoint's optimizer files.
class StoredOptimizer {
 public:
  void Add(const TensorSources& file);
  // Gives nothing unless all of the tensor is there, in that type and size.
  std::optional<TensorSource> Find(const std::string& name, const TensorSpec& spec) const;

 private:
  using Slices = std::map<int64_t, TensorSource>;  // By their first elements.

  TensorSources whole_;
  std::map<std::string, Slices> sliced_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_OPTIMIZER_FILES_H_
