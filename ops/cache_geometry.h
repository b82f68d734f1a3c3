// What every device's kernels for the key-value cache share.
//
// The cache is a list of *pages* of 64 positions, so it grows at its end. For each key and value
// head, a page holds the keys as [D, 64] and then the values as [64, D rounded up to 16]. Both
// products of attention thus add up whole rows.
//
// The *queries* of a key and value head are those of its group of heads, position by position. A
// kernel takes a *strip* of them at a time. If there are too few strips to keep a device busy, each
// one's pages are cut into *parts*, whose results are merged afterwards.

#ifndef LOCKSTEP_OPS_CACHE_GEOMETRY_H_
#define LOCKSTEP_OPS_CACHE_GEOMETRY_H_

#include <cstdint>

#include "core/base/arithmetic.h"

namespace lockstep {

struct CachedAttention {
  static constexpr int64_t kPage = 64;

  constexpr int64_t group() const { return heads / kv_heads; }
  constexpr int64_t queries() const { return length * group(); }
  constexpr int64_t value_stride() const { return DivideRoundingUp(head_dim, 16) * 16; }
  constexpr int64_t head_floats() const { return kPage * (head_dim + value_stride()); }

  // These two return offsets in the cache.
  constexpr int64_t KeysAt(int64_t page, int64_t kv_head) const {
    return (page * kv_heads + kv_head) * head_floats();
  }
  constexpr int64_t ValuesAt(int64_t page, int64_t kv_head) const {
    return KeysAt(page, kv_head) + kPage * head_dim;
  }

  // These return offsets in the op's operands. New keys and values are `kv_stride` apart.
  constexpr int64_t QAt(int64_t kv_head, int64_t query) const {
    return query / group() * (packed ? kv_stride() : heads * head_dim) +
           (kv_head * group() + query % group()) * head_dim;
  }
  constexpr int64_t kv_stride() const {
    return (packed ? heads + 2 * kv_heads : kv_heads) * head_dim;
  }
  constexpr int64_t k_offset() const { return packed ? heads * head_dim : 0; }
  constexpr int64_t v_offset() const { return packed ? (heads + kv_heads) * head_dim : 0; }
  // Returns which run of D elements of y is a query's.
  constexpr int64_t ResultOf(int64_t kv_head, int64_t query) const {
    return query / group() * heads + kv_head * group() + query % group();
  }

  // Returns the positions that a query sees, if the op's first position is `start`.
  constexpr Range Visible(int64_t start, int64_t query) const {
    const int64_t end = start + query / group() + 1;
    return {end > window ? end - window : 0, end};
  }
  // Returns the pages of one part of a strip.
  constexpr Range PagesOf(int64_t start, Range strip, int64_t parts, int64_t part) const {
    const int64_t first = Visible(start, strip.begin).begin / kPage;
    const int64_t end = DivideRoundingUp(Visible(start, strip.end - 1).end, kPage);
    const Range own = EvenShare(end - first, parts, part);
    return {first + own.begin, first + own.end};
  }

  int64_t length;  // The number of new positions.
  int64_t capacity;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  bool packed;
  int64_t window;
  float scale;  // The factor that multiplies the scores.
};

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_CACHE_GEOMETRY_H_
