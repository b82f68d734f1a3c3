// The matrix products of one attention head, in float32 and in bf16. The two classes have the same
// members, which the first documents. Like simd-inl.h, this is included once for each instruction
// set.

#if defined(LOCKSTEP_BACKENDS_CPU_ATTENTION_PRODUCTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_BACKENDS_CPU_ATTENTION_PRODUCTS_INL_H_
#undef LOCKSTEP_BACKENDS_CPU_ATTENTION_PRODUCTS_INL_H_
#else
#define LOCKSTEP_BACKENDS_CPU_ATTENTION_PRODUCTS_INL_H_
#endif

#include "backends/cpu/attention_plan.h"
#include "backends/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// One thread's share of a plan.
struct HeadScratch {
  template <typename T = float>
  T* Part(int64_t offset) const {
    return reinterpret_cast<T*>(scratch + offset);
  }

  // Copies `count` of a head's rows to `offset`, and pads them with zeros to [rows, width].
  template <typename T>
  HWY_NOINLINE void CopyRows(const T* from, int64_t stride, int64_t count, int64_t offset,
                             int64_t rows) const {
    constexpr hn::ScalableTag<uint16_t> kBits;
    constexpr int64_t kStep = hn::MaxLanes(kBits);
    constexpr int64_t kPerNumber = sizeof(T) / sizeof(uint16_t);
    const int64_t used = a.head_dim * kPerNumber;
    const int64_t width = m.width * kPerNumber;
    auto* to = Part<uint16_t>(offset);
    for (int64_t row = 0; row < count; ++row, to += width) {
      const auto* bits = reinterpret_cast<const uint16_t*>(from + row * stride);
      for (int64_t at = 0; at < width; at += kStep) {
        hn::StoreU(at + kStep <= used
                       ? hn::LoadU(kBits, bits + at)
                       : hn::LoadN(kBits, bits + at, std::max<int64_t>(used - at, 0)),
                   kBits, to + at);
      }
    }
    std::fill_n(to, (rows - count) * width, 0);
  }

  const Attention& a;
  const HeadMemory& m;
  bool for_gradient;
  float* scratch;
  const ProductsBySize* tiles;
};

// A strip has two operands. Each indexes HeadMemory's arrays.
enum StripOperand { kQueries, kUpstream };

// c [rows, 2 kLanes] = a [rows, depth] b [depth, 2 kLanes], or += if `adds` is set. The fields
// named after a row or a column are strides.
struct StripProduct {
  const float* a;
  int64_t a_row;
  int64_t a_column;
  const float* b;
  int64_t b_row;
  float* c;
  int64_t c_row;
  int64_t depth;
  bool adds;
};

// Computes kRows rows at a time in registers, and the remaining rows in smaller groups.
template <int kRows = (kLanes >= 16 ? 8 : 6)>
HWY_NOINLINE void MultiplyByStrip(StripProduct p, int64_t rows) {
  for (; rows >= kRows; rows -= kRows, p.a += kRows * p.a_row, p.c += kRows * p.c_row) {
    Reals<kRows> low, high;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) low[r] = high[r] = Splat(0);
    for (int64_t i = 0; i < p.depth; ++i) {
      const Real b_low = hn::LoadU(kReals, p.b + i * p.b_row);
      const Real b_high = hn::LoadU(kReals, p.b + i * p.b_row + kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Real a = Splat(p.a[r * p.a_row + i * p.a_column]);
        low[r] = hn::MulAdd(a, b_low, low[r]);
        high[r] = hn::MulAdd(a, b_high, high[r]);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      float* c = p.c + r * p.c_row;
      hn::StoreU(p.adds ? low[r] + hn::LoadU(kReals, c) : low[r], kReals, c);
      hn::StoreU(p.adds ? high[r] + hn::LoadU(kReals, c + kLanes) : high[r], kReals, c + kLanes);
    }
  }
  if constexpr (kRows > 1) {
    if (rows > 0) MultiplyByStrip<(kRows > 4 ? 4 : kRows / 2)>(p, rows);
  }
}

class Float32Products : HeadScratch {
 public:
  using Operand = float;
  static constexpr int64_t kStrip = 2 * kLanes;
  static constexpr int64_t kScoreStride = kStrip;
  static_assert(kFloat32Strip % kStrip == 0);

  // Stores one vector of queries for the keys `key` and `key` + 1 of a block, where the products
  // read them. `key` is even.
  struct Writer {
    HWY_INLINE void Weights(int64_t key, Real even, Real odd) const {
      Store(weights, key, even, odd);
    }
    HWY_INLINE void WeightsForGradient(int64_t key, Real even, Real odd) const {
      Weights(key, even, odd);
    }
    HWY_INLINE void ScoreGradients(int64_t key, Real even, Real odd) const {
      Store(gradients, key, even, odd);
    }
    static HWY_INLINE void Store(float* block, int64_t key, Real even, Real odd) {
      hn::StoreU(even, kReals, block + key * kStrip);
      hn::StoreU(odd, kReals, block + (key + 1) * kStrip);
    }

    float* weights;
    float* gradients;
  };

  explicit Float32Products(const HeadScratch& own) : HeadScratch(own) {}

  // Returns the keys that the products take in order to cover `keys`.
  static Range Covering(Range keys) { return keys; }
  Writer WriterAt(int64_t lane) const {
    return {Part(m.scores) + lane, Part(m.score_gradients) + lane};
  }

  void LoadKeys(const float* keys, const float* values) const {
    CopyRows(keys, a.kv_stride(), a.length, m.keys, a.length);
    CopyRows(values, a.kv_stride(), a.length, m.values, a.length);
  }

  // The lanes past the last query get zeros.
  HWY_NOINLINE HWY_FLATTEN void LoadStrip(StripOperand which, const float* rows, int64_t stride,
                                          int64_t queries) {
    queries_ = queries;
    float* columns = Part(m.columns[which]);
    if (queries < kStrip) std::fill_n(columns, a.head_dim * kStrip, 0.0F);
    ForEachColumnVector(rows, stride, queries, a.head_dim,
                        [=](Real values, int64_t i, auto lanes) HWY_ATTR {
                          hn::StoreU(values, kReals, columns + i * kStrip + lanes.at);
                        });
    if (for_gradient) CopyRows(rows, stride, queries, m.rows[which], queries);
  }

  // The part `to` [keys, queries] = the part `from` [keys, features] times the operand's transpose.
  void SumOverFeatures(Range keys, int64_t from, StripOperand which, int64_t to) const {
    MultiplyByStrip({Part(from) + keys.begin * m.width, m.width, 1, Part(m.columns[which]), kStrip,
                     Part(to), kStrip, a.head_dim, false},
                    keys.size());
  }

  // Adds values' weights to the result, or for the gradient keys' (scores' gradients). Unless
  // `adds` is set, this starts the sum.
  void SumOverKeys(Range keys, bool adds) const {
    constexpr int64_t kCachedKeys = 64;  // These stay in the level 1 cache.
    const float* by_key = Part(for_gradient ? m.keys : m.values);
    const float* block = Part(for_gradient ? m.score_gradients : m.scores);
    for (int64_t key = keys.begin; key < keys.end; key += kCachedKeys) {
      MultiplyByStrip(
          {by_key + key * m.width, 1, m.width, block + (key - keys.begin) * kStrip, kStrip,
           Part(m.result), kStrip, std::min(kCachedKeys, keys.end - key), adds || key > keys.begin},
          a.head_dim);
    }
  }

  // Adds to the part `sums` [keys, features] the scores' gradients times the queries, or the
  // weights times dy.
  void SumOverQueries(Range keys, StripOperand which, int64_t sums) const {
    const float* block = Part(which == kQueries ? m.score_gradients : m.scores);
    for (int64_t i = 0; i < a.head_dim; i += kStrip) {
      MultiplyByStrip({block, kStrip, 1, Part(m.rows[which]) + i, m.width,
                       Part(sums) + keys.begin * m.width + i, m.width, queries_, true},
                      keys.size());
    }
  }

 private:
  int64_t queries_ = 0;
};

class Bf16Products : HeadScratch {
 public:
  using Operand = BFloat16;
  static constexpr int64_t kStrip = kBf16Strip;
  static constexpr int64_t kScoreStride = HeadMemory::kBf16ScoreStride;

  // A block is the right operand of the sum over keys, and the left of the sum over queries.
  struct Writer {
    HWY_INLINE void Weights(int64_t key, Real even, Real odd) const { Pack(key, even, odd); }
    HWY_INLINE void WeightsForGradient(int64_t key, Real even, Real odd) const {
      Store(weights, key, even, odd);
    }
    HWY_INLINE void ScoreGradients(int64_t key, Real even, Real odd) const {
      Pack(key, even, odd);
      Store(gradients, key, even, odd);
    }

    // Rounds the upper halves to the nearest, and a tie away from zero, in a sixth of the
    // instructions of RoundUpperHalves. A NaN that comes from bf16 operands has no lower half, so
    // it stays NaN.
    static HWY_INLINE Word Round(Real values) {
      return hn::BitCast(kWords, values) + SplatWord(0x8000);
    }
    HWY_INLINE void Pack(int64_t key, Real even, Real odd) const {
      hn::StoreU(hn::OrAnd(ShiftRight<16>(Round(even)), Round(odd), SplatWord(0xFFFF0000)), kWords,
                 pairs + key * (kStrip / 2));
    }
    static HWY_INLINE void Store(uint16_t* block, int64_t key, Real even, Real odd) {
      constexpr hn::ScalableTag<uint16_t> kBits;
      const auto both =
          hn::ConcatOdd(kBits, hn::BitCast(kBits, Round(odd)), hn::BitCast(kBits, Round(even)));
      hn::StoreU(hn::LowerHalf(kHalves, both), kHalves, block + key * kStrip);
      hn::StoreU(hn::UpperHalf(kHalves, both), kHalves, block + (key + 1) * kStrip);
    }

    uint32_t* pairs;
    uint16_t* weights;
    uint16_t* gradients;
  };

  explicit Bf16Products(const HeadScratch& own) : HeadScratch(own) {}

  static Range Covering(Range keys) {
    return {keys.begin / kKeyStep * kKeyStep, DivideRoundingUp(keys.end, kKeyStep) * kKeyStep};
  }
  Writer WriterAt(int64_t lane) const {
    return {Part<uint32_t>(m.packed_block) + lane, Part<uint16_t>(m.blocks[kUpstream]) + lane,
            Part<uint16_t>(m.blocks[kQueries]) + lane};
  }

  void LoadKeys(const BFloat16* keys, const BFloat16* values) const {
    CopyRows(keys, a.kv_stride(), a.length, m.keys, m.length);
    CopyRows(values, a.kv_stride(), a.length, m.values, m.length);
    PackLeft({Numbers(for_gradient ? m.keys : m.values), m.width, /*is_transposed=*/true},
             a.head_dim, m.length, Part<BFloat16>(m.transposed), m.transposed_stride);
  }

  void LoadStrip(StripOperand which, const BFloat16* rows, int64_t stride, int64_t queries) const {
    CopyRows(rows, stride, queries, m.rows[which], kStrip);
    PackRight({Numbers(m.rows[which]), m.width, /*is_transposed=*/true}, {a.head_dim, kStrip},
              Part<BFloat16>(m.columns[which]));
    if (!for_gradient) return;
    PackRight({Numbers(m.rows[which]), m.width}, {kStrip, a.head_dim},
              Part<BFloat16>(m.packed_rows[which]));
  }

  void SumOverFeatures(Range keys, int64_t from, StripOperand which, int64_t to) const {
    For(keys).over_features.Run(Numbers(from) + keys.begin * m.width, Numbers(m.columns[which]),
                                Part(to), Part(m.tile_scratch));
  }

  void SumOverKeys(Range keys, bool adds) const {
    if (!adds) std::fill_n(Part(m.result), a.head_dim * kStrip, 0.0F);
    For(keys).over_keys.Run(Numbers(m.transposed) + keys.begin, Numbers(m.packed_block),
                            Part(m.result), Part(m.tile_scratch));
  }

  void SumOverQueries(Range keys, StripOperand which, int64_t sums) const {
    For(keys).over_queries.Run(Numbers(m.blocks[which]), Numbers(m.packed_rows[which]),
                               Part(sums) + keys.begin * m.width, Part(m.tile_scratch));
  }

 private:
  const BFloat16* Numbers(int64_t offset) const { return Part<BFloat16>(offset); }
  const BlockProducts& For(Range keys) const { return (*tiles)[keys.size() / kKeyStep - 1]; }
};

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
