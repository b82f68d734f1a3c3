// What every device's attention kernels share.

#ifndef LOCKSTEP_OPS_ATTENTION_GEOMETRY_H_
#define LOCKSTEP_OPS_ATTENTION_GEOMETRY_H_

#include <cstddef>
#include <cstdint>

#include "ops/dropout.h"

namespace lockstep {

// Queries, keys and values, or their gradients.
template <typename T>
struct Qkv {
  T* q;
  T* k;
  T* v;
};

struct Attention {
  // The number of query heads that share one key and value head.
  constexpr int64_t group() const { return heads / kv_heads; }
  constexpr int operands() const { return packed ? 1 : 3; }
  // The index of the bias among an op's `inputs` inputs, if it is `biased`.
  constexpr size_t BiasIndex(size_t inputs) const {
    return SegmentsIndex(inputs) - (segmented ? 1 : 0);
  }
  // The index of the segment ids among an op's `inputs` inputs, if it is `segmented`.
  constexpr size_t SegmentsIndex(size_t inputs) const { return inputs - (drops ? 2 : 1); }

  // Within its segment, a query sees the keys from `behind` positions before it to `ahead` after.
  constexpr int64_t behind() const { return window - 1; }
  constexpr int64_t ahead() const { return causal ? 0 : window - 1; }
  constexpr bool windowed() const { return window < length; }

  // Each stride is the number of elements from one position to the next.
  constexpr int64_t y_stride() const { return heads * head_dim; }
  constexpr int64_t q_stride() const { return (packed ? heads + 2 * kv_heads : heads) * head_dim; }
  constexpr int64_t kv_stride() const { return packed ? q_stride() : kv_heads * head_dim; }

  // These return the offset of a head's first position in each tensor.
  constexpr int64_t YAt(int64_t sample, int64_t head) const {
    return sample * length * y_stride() + head * head_dim;
  }
  constexpr int64_t QAt(int64_t sample, int64_t head) const {
    return sample * length * q_stride() + head * head_dim;
  }
  constexpr int64_t KvAt(int64_t sample, int64_t kv_head) const {
    return sample * length * kv_stride() + kv_head * head_dim;
  }
  constexpr int64_t StatisticsAt(int64_t sample, int64_t head) const {
    return (sample * heads + head) * length;
  }
  // Only `biased` attention has these two. The peaks follow the statistics in one tensor.
  constexpr int64_t PeaksAt(int64_t sample, int64_t head) const {
    return StatisticsAt(samples + sample, head);
  }
  constexpr int64_t BiasAt(int64_t sample, int64_t head) const {
    return sample * bias_sample_stride + head * bias_head_stride;
  }

  // Finds q, k and v from the addresses of an op's first operands.
  template <typename T>
  constexpr Qkv<T> Locate(void* const* addresses) const {
    T* const q = static_cast<T*>(addresses[0]);
    if (packed) return {q, q + heads * head_dim, q + (heads + kv_heads) * head_dim};
    return {q, static_cast<T*>(addresses[1]), static_cast<T*>(addresses[2])};
  }

  // A weight's random bits are RandomWord(MaskKey(...), MaskIndex(...)).
  constexpr uint64_t MaskKey(const DrawPosition& position, int64_t sample, int64_t head) const {
    return Derive(DropoutKey(position, layer, sample), head);
  }
  constexpr uint32_t MaskIndex(int64_t query, int64_t key) const {
    return static_cast<uint32_t>(key * length + query);
  }

  int64_t samples;
  int64_t length;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  bool packed;
  bool causal;
  int64_t window;  // At most `length`, which hides nothing.
  bool segmented;
  float scale;  // The factor that multiplies the scores.

  bool drops;
  int64_t layer;
  uint32_t drop_threshold;
  float keep_scale;

  bool biased = false;
  // A stride is 0 along an axis on which the bias has one entry.
  int64_t bias_sample_stride = 0;
  int64_t bias_head_stride = 0;
  int64_t bias_query_stride = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_OPS_ATTENTION_GEOMETRY_H_
