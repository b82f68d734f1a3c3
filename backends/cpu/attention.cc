// A head is computed in *strips*. A strip is as many queries as two vectors have lanes, against all
// the keys that they see. A strip's matrices are [keys or features, queries], so each query stays
// in its lane, softmax needs no sums across lanes, and no size has to be a multiple of anything.
// One thread does a whole head in a fixed order, so the result does not depend on the thread count.

#include "ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels.h"

#ifndef LOCKSTEP_BACKENDS_CPU_ATTENTION_ONCE_
#define LOCKSTEP_BACKENDS_CPU_ATTENTION_ONCE_
namespace lockstep::cpu {
namespace {

// The layout of one thread's scratch memory, as offsets in floats. It suits every instruction set.
struct HeadMemory {
  static constexpr int64_t kWidestStrip = 32;

  HeadMemory(const Attention& a, bool for_gradient)
      : width(DivideRoundingUp(a.head_dim, kWidestStrip) * kWidestStrip) {
    const auto take = [&](int64_t rows, int64_t columns) {
      return std::exchange(size, size + rows * columns);
    };
    keys = take(a.length, width);
    values = take(a.length, width);
    scores = take(a.length, kWidestStrip);
    strip = take(width, kWidestStrip);
    if (!for_gradient) return;
    key_sums = take(a.length, width);
    value_sums = take(a.length, width);
    score_gradients = take(a.length, kWidestStrip);
    rows = take(kWidestStrip, width);
  }

  int64_t width;  // The number of features of one position, with padding.
  int64_t size = 0;
  int64_t keys = 0, values = 0, key_sums = 0, value_sums = 0;  // [length, width]
  int64_t scores = 0, score_gradients = 0;                     // [length, queries]
  int64_t strip = 0;                                           // [features, queries]
  int64_t rows = 0;                                            // [queries, width]
};

}  // namespace
}  // namespace lockstep::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kStrip = 2 * kLanes;
static_assert(HeadMemory::kWidestStrip % kStrip == 0);

// c [rows, kStrip] = a [rows, depth] b [depth, kStrip], or += if `adds` is set. The fields named
// after a row or a column are strides.
struct Product {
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
HWY_NOINLINE void Multiply(Product p, int64_t rows) {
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
    if (rows > 0) Multiply<(kRows > 4 ? 4 : kRows / 2)>(p, rows);
  }
}

// Prefetches the next head's rows a few at a time, while this head's softmax keeps the core busy.
class Lookahead {
 public:
  void Add(const float* first_row, int64_t stride) { tensors_[count_++] = {first_row, stride}; }
  void Start(int64_t rows, int64_t width) {
    rows_ = rows;
    width_ = width;
  }

  HWY_INLINE void FetchRow() {
    if (rows_ == 0) return;
    auto& [row, stride] = tensors_[next_];
    for (int64_t at = 0; at < width_; at += 16)
      __builtin_prefetch(row + at, /*rw=*/0, /*locality=*/2);
    row += stride;
    if (++next_ < count_) return;
    next_ = 0;
    --rows_;
  }

 private:
  std::array<std::pair<const float*, int64_t>, 5> tensors_;
  int count_ = 0;
  int next_ = 0;
  int64_t rows_ = 0;
  int64_t width_ = 0;
};

// Returns exp(log), or 0 below exp(-60). Such weights are negligible, and would soon produce slow
// subnormal numbers.
HWY_INLINE Real Weight(Real log) {
  const auto is_nothing = log < Splat(-60);
  return hn::IfThenZeroElse(is_nothing, Exp(hn::IfThenZeroElse(is_nothing, log)));
}

// One sample's key and value head, and the query heads that use it.
class Head {
 public:
  Head(const Attention& a, const HeadMemory& memory, const KernelArgs& args, float* scratch,
       int64_t sample, int64_t kv_head)
      : a_(a),
        m_(memory),
        args_(args),
        scratch_(scratch),
        sample_(sample),
        kv_head_(kv_head),
        in_(a.Locate<const float>(args.inputs.data())) {
    const int64_t at = a.KvAt(sample, kv_head);
    CopyRows(in_.k + at, a.kv_stride(), Part(m_.keys), m_.width, a.length);
    CopyRows(in_.v + at, a.kv_stride(), Part(m_.values), m_.width, a.length);
  }

  // Sets the head whose rows are prefetched while this one is computed.
  void Expect(int64_t sample, int64_t head, bool for_gradient) {
    ahead_.Add(in_.q + a_.QAt(sample, head), a_.q_stride());
    for (const float* kv : {in_.k, in_.v})
      ahead_.Add(kv + a_.KvAt(sample, head / a_.group()), a_.kv_stride());
    if (for_gradient) {
      for (const int i : {0, 1})
        ahead_.Add(args_.in(a_.operands() + i) + a_.YAt(sample, head), a_.y_stride());
    } else {
      ahead_.Add(args_.out(0) + a_.YAt(sample, head), a_.y_stride());
    }
    ahead_.Start(a_.length, a_.head_dim);
  }

  void Forward(int64_t head) {
    for (int64_t first = 0; first < a_.length; first += kStrip) {
      const Strip s = StripAt(head, first);
      Score(s);
      std::array<float, kStrip> factors{};
      for (const int64_t lane : {int64_t{0}, kLanes}) Softmax(s, lane, factors.data());
      SumOverKeys(s, Part(m_.values), Part(m_.scores));
      StoreStrip(s, factors, args_.out(0) + s.y_at, a_.y_stride());
    }
  }

  void Backward() {
    const Qkv<float> out = a_.Locate<float>(args_.outputs.data());
    for (const int64_t sums : {m_.key_sums, m_.value_sums}) {
      std::fill_n(Part(sums), a_.length * m_.width, 0.0F);
    }
    std::array<float, kStrip> scales{};
    scales.fill(a_.scale);
    for (int64_t head = kv_head_ * a_.group(); head < (kv_head_ + 1) * a_.group(); ++head) {
      for (int64_t first = 0; first < a_.length; first += kStrip) {
        const Strip s = StripAt(head, first);
        const float* dy = args_.in(a_.operands()) + s.y_at;
        Score(s);
        LoadStrip(s, dy, a_.y_stride(), 1);
        SumOverFeatures(s, Part(m_.values), Part(m_.score_gradients));
        for (const int64_t lane : {int64_t{0}, kLanes}) SoftmaxGradient(s, lane);
        AddOverQueries(s, Part(m_.scores), dy, a_.y_stride(), 1, Part(m_.value_sums));
        AddOverQueries(s, Part(m_.score_gradients), in_.q + s.q_at, a_.q_stride(), a_.scale,
                       Part(m_.key_sums));
        SumOverKeys(s, Part(m_.keys), Part(m_.score_gradients));
        StoreStrip(s, scales, out.q + s.q_at, a_.q_stride());
      }
    }
    const int64_t at = a_.KvAt(sample_, kv_head_);
    CopyRows(Part(m_.key_sums), m_.width, out.k + at, a_.kv_stride(), a_.length);
    CopyRows(Part(m_.value_sums), m_.width, out.v + at, a_.kv_stride(), a_.length);
  }

 private:
  struct Strip {
    int64_t first;
    int64_t queries;
    int64_t keys;
    int64_t q_at, y_at, statistics_at;  // The offsets of the strip's first query.
    uint64_t mask_key;
  };

  float* Part(int64_t offset) const { return scratch_ + offset; }

  Strip StripAt(int64_t head, int64_t first) const {
    const int64_t queries = std::min(kStrip, a_.length - first);
    const auto* position = args_.in<DrawPosition>(args_.inputs.size() - 1);
    return {first,
            queries,
            a_.causal ? first + queries : a_.length,
            a_.QAt(sample_, head) + first * a_.q_stride(),
            a_.YAt(sample_, head) + first * a_.y_stride(),
            a_.StatisticsAt(sample_, head) + first,
            a_.drops ? a_.MaskKey(*position, sample_, head) : 0};
  }

  void CopyRows(const float* from, int64_t from_row, float* to, int64_t to_row,
                int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      ForEachVector({0, a_.head_dim}, [&](auto lanes) HWY_ATTR {
        lanes.Store(lanes.Load(from + row * from_row), to + row * to_row);
      });
    }
  }

  // LoadStrip and StoreStrip transpose the queries' rows into the strip and out of it. Unused lanes
  // hold zeros.
  HWY_NOINLINE HWY_FLATTEN void LoadStrip(const Strip& s, const float* rows, int64_t stride,
                                          float scale) const {
    float* strip = Part(m_.strip);
    if (s.queries < kStrip) std::fill_n(strip, a_.head_dim * kStrip, 0.0F);
    ForEachColumnVector(rows, stride, s.queries, a_.head_dim,
                        [=](Real values, int64_t i, auto lanes) HWY_ATTR {
                          hn::StoreU(values * Splat(scale), kReals, strip + i * kStrip + lanes.at);
                        });
  }
  HWY_NOINLINE HWY_FLATTEN void StoreStrip(const Strip& s, const std::array<float, kStrip>& factors,
                                           float* rows, int64_t stride) const {
    ForEachColumnVector(Part(m_.strip), kStrip, a_.head_dim, s.queries,
                        [&](Real values, int64_t query, auto lanes) HWY_ATTR {
                          lanes.Store(values * Splat(factors[query]), rows + query * stride);
                        });
  }

  // result [keys, queries] = by_key [keys, features] strip
  void SumOverFeatures(const Strip& s, const float* by_key, float* result) const {
    Multiply({by_key, m_.width, 1, Part(m_.strip), kStrip, result, kStrip, a_.head_dim, false},
             s.keys);
  }

  // strip = by_key' weights [keys, queries], in blocks of keys that stay in the level 1 cache.
  void SumOverKeys(const Strip& s, const float* by_key, const float* weights) const {
    constexpr int64_t kBlock = 64;
    for (int64_t key = 0; key < s.keys; key += kBlock) {
      Multiply({by_key + key * m_.width, 1, m_.width, weights + key * kStrip, kStrip,
                Part(m_.strip), kStrip, std::min(kBlock, s.keys - key), key > 0},
               a_.head_dim);
    }
  }

  // sums [keys, features] += weights [keys, queries] by_query [queries, features] scale
  void AddOverQueries(const Strip& s, const float* weights, const float* by_query, int64_t stride,
                      float scale, float* sums) const {
    float* rows = Part(m_.rows);
    if (m_.width > a_.head_dim) std::fill_n(rows, s.queries * m_.width, 0.0F);
    for (int64_t query = 0; query < s.queries; ++query) {
      ForEachVector({0, a_.head_dim}, [&](auto lanes) HWY_ATTR {
        lanes.Store(lanes.Load(by_query + query * stride) * Splat(scale), rows + query * m_.width);
      });
    }
    for (int64_t i = 0; i < a_.head_dim; i += kStrip) {
      Multiply({weights, kStrip, 1, rows + i, m_.width, sums + i, m_.width, s.queries, true},
               s.keys);
    }
  }

  void Score(const Strip& s) const {
    LoadStrip(s, in_.q + s.q_at, a_.q_stride(), a_.scale);
    SumOverFeatures(s, Part(m_.keys), Part(m_.scores));
    for (int64_t key = s.first + 1; a_.causal && key < s.keys; ++key) {
      std::fill_n(Part(m_.scores) + key * kStrip, key - s.first,
                  -std::numeric_limits<float>::infinity());
    }
  }

  // Returns dropout's factors for one key and the vector of queries that starts at `lane`.
  HWY_INLINE Real Mask(const Strip& s, int64_t lane, int64_t key) const {
    if (!a_.drops) return Splat(1);
    const Word bits = RandomWord(s.mask_key, hn::Iota(kWords, a_.MaskIndex(s.first + lane, key)));
    const auto dropped = hn::RebindMask(kReals, ShiftRight<1>(bits) < SplatWord(a_.drop_threshold));
    return hn::IfThenZeroElse(dropped, Splat(a_.keep_scale));
  }

  // Turns the scores into unnormalized weights, and writes the normalizing `factors`.
  void Softmax(const Strip& s, int64_t lane, float* factors) {
    if (lane >= s.queries) return;
    float* scores = Part(m_.scores) + lane;
    Real peak = hn::LoadU(kReals, scores);
    for (int64_t key = 1; key < s.keys; ++key)
      peak = hn::Max(peak, hn::LoadU(kReals, scores + key * kStrip));
    Real sum = Splat(0);
    for (int64_t key = 0; key < s.keys; ++key) {
      const Real weight = Weight(hn::LoadU(kReals, scores + key * kStrip) - peak);
      sum = sum + weight;
      ahead_.FetchRow();
      hn::StoreU(weight * Mask(s, lane, key), kReals, scores + key * kStrip);
    }
    hn::StoreU(Splat(1) / sum, kReals, factors + lane);
    hn::StoreN(peak + hn::Log(kReals, sum), kReals, args_.out(1) + s.statistics_at + lane,
               s.queries - lane);
  }

  // Turns the scores into weights, and the weights' gradients into the scores' gradients.
  void SoftmaxGradient(const Strip& s, int64_t lane) {
    if (lane >= s.queries) return;
    // The softmax-weighted mean of a query's weight gradients equals dy . y.
    std::array<float, kLanes> means{};
    for (int64_t i = 0; i < std::min(kLanes, s.queries - lane); ++i) {
      const int64_t at = s.y_at + (lane + i) * a_.y_stride();
      Real dot = Splat(0);
      ForEachVector({at, at + a_.head_dim}, [&](auto lanes) HWY_ATTR {
        dot = hn::MulAdd(lanes.Load(args_.in(a_.operands())),
                         lanes.Load(args_.in(a_.operands() + 1)), dot);
      });
      means[i] = hn::ReduceSum(kReals, dot);
    }
    const Real mean = hn::LoadU(kReals, means.data());
    const Real statistic =
        hn::LoadN(kReals, args_.in(a_.operands() + 2) + s.statistics_at + lane, s.queries - lane);
    for (int64_t key = 0; key < s.keys; ++key) {
      float* score = Part(m_.scores) + key * kStrip + lane;
      float* gradient = Part(m_.score_gradients) + key * kStrip + lane;
      const Real weight = Weight(hn::LoadU(kReals, score) - statistic);
      const Real mask = Mask(s, lane, key);
      ahead_.FetchRow();
      hn::StoreU(weight * mask, kReals, score);
      hn::StoreU(weight * (hn::LoadU(kReals, gradient) * mask - mean), kReals, gradient);
    }
  }

  const Attention a_;
  const HeadMemory m_;
  const KernelArgs& args_;
  float* const scratch_;
  const int64_t sample_;
  const int64_t kv_head_;
  const Qkv<const float> in_;
  Lookahead ahead_;
};

// `heads` indexes the query heads of all samples.
void ForwardHeads(const Attention& a, const HeadMemory& memory, const KernelArgs& args,
                  float* scratch, Range heads) {
  for (int64_t i = heads.begin; i < heads.end; ++i) {
    Head head(a, memory, args, scratch, i / a.heads, i % a.heads / a.group());
    if (i + 1 < heads.end)
      head.Expect((i + 1) / a.heads, (i + 1) % a.heads, /*for_gradient=*/false);
    head.Forward(i % a.heads);
  }
}

// `heads` indexes the key and value heads of all samples.
void BackwardHeads(const Attention& a, const HeadMemory& memory, const KernelArgs& args,
                   float* scratch, Range heads) {
  for (int64_t i = heads.begin; i < heads.end; ++i) {
    Head head(a, memory, args, scratch, i / a.kv_heads, i % a.kv_heads);
    if (i + 1 < heads.end)
      head.Expect((i + 1) / a.kv_heads, (i + 1) % a.kv_heads * a.group(), /*for_gradient=*/true);
    head.Backward();
  }
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(ForwardHeads);
HWY_EXPORT(BackwardHeads);

// Each work item is a range of heads, and has its own scratch memory.
KernelOrError PrepareAttention(const KernelSetup& setup, bool for_gradient) {
  const Attention a = DescribeAttention(setup.inputs, setup.attrs);
  const HeadMemory memory(a, for_gradient);
  const int64_t heads = a.samples * (for_gradient ? a.kv_heads : a.heads);
  const int64_t runs = std::min<int64_t>(setup.device.info().threads, heads);
  const auto work =
      for_gradient ? HWY_DYNAMIC_POINTER(BackwardHeads) : HWY_DYNAMIC_POINTER(ForwardHeads);
  return ParallelKernel(
      setup, {runs, setup.inputs[0].elements(), runs * memory.size * sizeof(float)},
      [=](const KernelArgs& args, Range own) {
        for (int64_t run = own.begin; run < own.end; ++run) {
          work(a, memory, args, static_cast<float*>(args.scratch) + run * memory.size,
               EvenShare(heads, runs, run));
        }
      });
}

}  // namespace

void RegisterAttention(Registry& registry) {
  AddKernel(registry, "attention",
            [](const KernelSetup& setup) { return PrepareAttention(setup, false); });
  AddKernel(registry, "attention_grad",
            [](const KernelSetup& setup) { return PrepareAttention(setup, true); });
}

}  // namespace lockstep::cpu
#endif
