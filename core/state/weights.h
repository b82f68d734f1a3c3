// A model's weights as sources: drawing them, taking them from a file, and filling an arena.

#ifndef LOCKSTEP_CORE_STATE_WEIGHTS_H_
#define LOCKSTEP_CORE_STATE_WEIGHTS_H_

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "core/state/state_layout.h"
#include "core/state/tensor_source.h"

namespace lockstep {

// Takes bytes that belong at `offset` in an arena.
using ArenaSink = absl::FunctionRef<absl::Status(size_t offset, std::string_view bytes)>;
// Gives its sink the contents of an arena, in pieces of tensors. What it leaves out is zero.
using ArenaReader = std::function<absl::Status(ArenaSink)>;

// Gives some bytes of an arena, which it may put in `buffer`.
using ArenaSource = std::function<absl::StatusOr<std::string_view>(size_t offset, size_t bytes,
                                                                   std::string& buffer)>;

// The arena must outlive the source.
ArenaSource SourceOfArena(std::span<const char> arena);
TensorSource TensorAt(ArenaSource arena, size_t offset, const TensorSpec& spec);

// Gives a source for each of the model's variables, by its name.
TensorSources DrawWeights(const Model& model, uint64_t seed);

// Gives the same from `stored`, which must hold exactly the model's tensors. A source's floats are
// float32 or bfloat16, and reading one that is not finite is an error.
struct MatchOptions {
  std::string origin;  // Starts every message.
  std::string advice;  // Ends the message about a mismatch.
  Strings drawn;       // These come from the seed instead, and need not be stored.
  uint64_t seed = 0;
  // If set, only the variables with these indices are needed, and only they are given.
  std::function<bool(int variable)> wants;
};
absl::StatusOr<TensorSources> MatchWeights(const Model& model, TensorSources stored,
                                           const MatchOptions& options);
// Does the same for one tensor.
absl::StatusOr<TensorSource> MatchTensor(const Variable& variable, TensorSource stored,
                                         const MatchOptions& options);

// Gives `sink` a tensor that belongs at `offset`.
absl::Status ReadInto(const TensorSource& source, size_t offset, ArenaSink sink);
// Gives `sink` the variables of the arena at `port`.
absl::Status ReadWeights(const Model& model, const StateLayout& layout,
                         const TensorSources& weights, int port, ArenaSink sink);

// Gives `sink` those weights as the average, if the layout has one.
absl::Status ReadAverage(const Model& model, const StateLayout& layout,
                         const TensorSources& weights, ArenaSink sink);

// The weights of a state arena, or their average if it has one. Reading a value that is not finite
// is an error.
TensorSources NameWeights(const Model& model, const StateLayout& layout, const ArenaSource& arena);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_WEIGHTS_H_
