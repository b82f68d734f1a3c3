// Causal attention for L new positions of one sequence, whose earlier keys and values are in a
// cache. `start` is int32 [1], the first new position. The cache must have room up to the last.
//
//   extend_cache      cache, start, k, v -> the cache, with the new keys and values
//   cached_attention  cache, start, q -> y [1, L, H D]. The cache must hold the new positions
//
// q, k and v are as in attention.cc, and one packed tensor may stand for them in both ops. The
// attributes are `heads`, `kv_heads`, `head_dim`, `packed`, `scale` and optionally `window`. What
// the cache holds after the last new position has no effect. cache_geometry.h has its layout.

#include "ops/cached_attention.h"

#include <limits>

#include "ops/op_helpers.h"

namespace lockstep {
namespace {

CachedAttention GeometryOf(const Attrs& attrs) {
  return {
      .heads = attrs.GetInt("heads"),
      .kv_heads = attrs.GetInt("kv_heads"),
      .head_dim = attrs.GetInt("head_dim"),
      .packed = attrs.GetBool("packed"),
      .window = attrs.Has("window") ? attrs.GetInt("window") : std::numeric_limits<int64_t>::max(),
      .scale = static_cast<float>(attrs.GetFloat("scale"))};
}

enum class CacheOp { kExtend, kAttend };

auto InferCacheOp(CacheOp op) {
  return [op](const Specs& in, const Attrs& attrs) -> absl::StatusOr<Specs> {
    LS_TRY(ExpectRank(in, 0, 3));
    LS_TRY(ExpectRank(in, 2, 3));
    const CachedAttention a = DescribeCachedAttention(in, attrs);
    if (a.kv_heads < 1 || a.heads < 1 || a.heads % a.kv_heads != 0) {
      return Invalid("kv_heads must divide heads");
    }
    if (a.window < 1) return Invalid("window must be at least 1");
    const TensorSpec y = F32({1, a.length, a.heads * a.head_dim});
    const Specs operands = op == CacheOp::kExtend || a.packed
                               ? Specs(a.packed ? 1 : 2, F32({1, a.length, a.kv_stride()}))
                               : Specs{y};
    LS_TRY(ExpectInputs(in, Join({{CacheSpec(attrs, a.capacity), {DType::kI32, {1}}}, operands})));
    return Specs{op == CacheOp::kExtend ? in[0] : y};
  };
}

}  // namespace

CachedAttention DescribeCachedAttention(const Specs& inputs, const Attrs& attrs) {
  CachedAttention a = GeometryOf(attrs);
  a.length = inputs[2].shape[1];
  a.capacity = inputs[0].shape[0] * CachedAttention::kPage;
  return a;
}

TensorSpec CacheSpec(const Attrs& attrs, int64_t capacity) {
  const CachedAttention a = GeometryOf(attrs);
  return F32({DivideRoundingUp(capacity, CachedAttention::kPage), a.kv_heads, a.head_floats()});
}

void RegisterCachedAttentionOps(Registry& registry) {
  registry.Add("extend_cache", OpDef{InferCacheOp(CacheOp::kExtend), nullptr, {0}});
  registry.Add("cached_attention", OpDef{InferCacheOp(CacheOp::kAttend)});
}

}  // namespace lockstep
