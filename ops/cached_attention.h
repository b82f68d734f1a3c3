#ifndef LOCKSTEP_OPS_CACHED_ATTENTION_H_
#define LOCKSTEP_OPS_CACHED_ATTENTION_H_

#include <string_view>

#include "core/graph/graph.h"
#include "ops/cache_geometry.h"

namespace lockstep {

// Returns the geometry of an extend_cache or cached_attention op. The op's inputs must be valid.
CachedAttention DescribeCachedAttention(const Specs& inputs, const Attrs& attrs);

// Returns the spec of a cache for at least `capacity` positions, for ops with these attributes.
TensorSpec CacheSpec(const Attrs& attrs, int64_t capacity);

// A matmul with this attribute may sum in another order when it has few rows, to read its second
// operand faster. Its first operand must not be transposed.
inline constexpr std::string_view kStreamsWeights = "streams_weights";

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_CACHED_ATTENTION_H_
