// A head is computed in *strips* of a few vectors of queries, and each strip against one *block* of
// keys after another. A strip's matrices are [keys or features, queries], so each query stays in
// its lane, and softmax needs no sums across lanes. Softmax is float32 whatever the operands' type.
// One thread does a whole head in a fixed order, so the result does not depend on the thread count.
//
// A strip leaves out the keys at either end that a bias masks for all its queries. If the rest of
// its bias is zero, as in a padding mask, the strip then runs as if it had none.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "backends/cpu/attention_plan.h"
#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/attention_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();  // The score of a masked key.

// Prefetches the next head's rows at an even pace, while this head's softmax keeps the core busy.
class Lookahead {
 public:
  void Add(ConstFloatPtr first_row, int64_t stride, int64_t width) {
    const int64_t bytes = first_row.is_bf16() ? 2 : 4;
    tensors_[count_++] = {static_cast<const char*>(first_row.data()), stride * bytes,
                          width * bytes};
  }
  // Spreads the rows over about `ticks` calls of Tick.
  void Start(int64_t rows, int64_t ticks) {
    left_ = rows_ = rows;
    ticks_ = ticks;
  }

  HWY_INLINE void Tick() {
    for (credit_ += rows_; credit_ >= ticks_ && left_ > 0; credit_ -= ticks_, --left_) {
      for (auto& [row, stride, bytes] : std::span(tensors_.data(), count_)) {
        for (int64_t at = 0; at < bytes; at += 64)
          __builtin_prefetch(row + at, /*rw=*/0, /*locality=*/2);
        row += stride;
      }
    }
  }

 private:
  struct Rows {
    const char* row;
    int64_t stride;
    int64_t bytes;
  };

  std::array<Rows, 6> tensors_{};
  size_t count_ = 0;
  int64_t rows_ = 0;
  int64_t left_ = 0;
  int64_t ticks_ = 1;
  int64_t credit_ = 0;
};

// Returns exp(log), or 0 below exp(-60). Such weights are negligible, and would soon produce slow
// subnormal numbers.
HWY_INLINE Real Weight(Real log) {
  const auto is_nothing = log < Splat(-60);
#if HWY_TARGET <= HWY_AVX3
  // This takes half the instructions of Exp. Rounding the power costs no more than rounding `log`
  // already has, and the polynomial for 2 ^ rest is off by less than 1e-7.
  const Real power = log * Splat(std::numbers::log2e_v<float>);
  const Real rest = power - hn::Floor(power);
  Real series = hn::MulAdd(rest, Splat(0.00186718286F), Splat(0.00901668762F));
  series = hn::MulAdd(rest, series, Splat(0.0558004472F));
  series = hn::MulAdd(rest, series, Splat(0.240164153F));
  series = hn::MulAdd(rest, series, Splat(0.693151363F));
  series = hn::MulAdd(rest, series, Splat(1));
  return hn::IfThenZeroElse(is_nothing, hn::MulByFloorPow2(series, power));
#else
  return hn::IfThenZeroElse(is_nothing, Exp(hn::IfThenZeroElse(is_nothing, log)));
#endif
}

// Writes `columns` [features, queries] as rows, each times its factor.
HWY_NOINLINE HWY_FLATTEN void StoreStrip(const float* columns, int64_t strip, int64_t features,
                                         std::span<const float> factors, FloatPtr rows,
                                         int64_t stride) {
  ForEachColumnVector(columns, strip, features, std::ssize(factors),
                      [=](Real values, int64_t query, auto lanes) HWY_ATTR {
                        lanes.Store(values * Splat(factors[query]), rows + query * stride);
                      });
}

struct Strip {
  int64_t first;
  int64_t queries;
  int64_t q_at, y_at, statistics_at;  // The offsets of the strip's first query.
  uint64_t mask_key;
  Range keys;  // Those that the products take, which cover all that the queries see.
  const float* bias = nullptr;  // The first query's row, if there is a bias to add.
};

// Dropout for the vector of queries that starts at `query`, and the block that starts at `key`.
struct WeightDropout {
  HWY_INLINE Real Apply(int64_t key_in_block, Real values) const {
    return a.drops ? values * Factors(key_in_block) : values;
  }
  HWY_INLINE Real Factors(int64_t key_in_block) const {
    const Word bits =
        RandomWord(mask_key, hn::Iota(kWords, a.MaskIndex(query, key + key_in_block)));
    const auto dropped = hn::RebindMask(kReals, ShiftRight<1>(bits) < SplatWord(a.drop_threshold));
    return hn::IfThenZeroElse(dropped, Splat(a.keep_scale));
  }

  Attention a;
  uint64_t mask_key;
  int64_t query;
  int64_t key;
};

// One thread's heads. A head's index counts the query heads of all samples.
template <typename Products>
class Heads : HeadScratch {
  using Operand = typename Products::Operand;
  static constexpr int64_t kStrip = Products::kStrip;
  static constexpr int64_t kScoreStride = Products::kScoreStride;
  using ByQuery = std::array<float, kStrip>;

 public:
  Heads(const HeadScratch& own, const KernelArgs& args)
      : HeadScratch(own), products_(own), in_(a.Locate<const Operand>(args.inputs.data())) {
    if (a.drops) position_ = args.in<DrawPosition>(args.inputs.size() - 1);
    if (a.segmented) segment_ids_ = args.in<int32_t>(a.SegmentsIndex(args.inputs.size()));
    if (a.biased) bias_ = args.in(a.BiasIndex(args.inputs.size()));
    out_ = args.floats_out(0);
    if (!for_gradient) {
      new_statistics_ = args.out(1);
      return;
    }
    dy_ = args.in<Operand>(a.operands());
    y_ = args.in<Operand>(a.operands() + 1);
    statistics_ = args.in(a.operands() + 2);
    dk_ = a.packed ? out_ + a.heads * a.head_dim : args.floats_out(1);
    dv_ = a.packed ? dk_ + a.kv_heads * a.head_dim : args.floats_out(2);
  }

  // For the gradient, `heads` must hold whole groups.
  void Run(Range heads) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      const int64_t kv_at = KvAt(head);
      if (head == heads.begin || head % a.group() == 0) {
        products_.LoadKeys(in_.k + kv_at, in_.v + kv_at);
        if (for_gradient) {
          for (const int64_t sums : {m.key_sums, m.value_sums})
            std::fill_n(Part(sums), m.length * m.width, 0.0F);
        }
      }
      ahead_ = {};
      if (head + 1 < heads.end) Expect(head + 1);
      segment_ = {0, a.segmented ? 0 : a.length};
      for (int64_t first = 0; first < a.length; first += kStrip) {
        Strip s = StripAt(head, first);
        s.keys = FindSeenKeys(head / a.heads, first);
        if (a.biased) ReadBias(head, s);
        s.keys = Products::Covering(s.keys);
        for_gradient ? Backward(s) : Forward(s);
      }
      if (for_gradient && (head + 1) % a.group() == 0) {
        StoreSums(Part(m.key_sums), a.scale, dk_ + kv_at);
        StoreSums(Part(m.value_sums), 1, dv_ + kv_at);
      }
    }
  }

 private:
  int64_t KvAt(int64_t head) const { return a.KvAt(head / a.heads, head % a.heads / a.group()); }

  Strip StripAt(int64_t index, int64_t first) const {
    const int64_t sample = index / a.heads;
    const int64_t head = index % a.heads;
    const int64_t queries = std::min(kStrip, a.length - first);
    return {first,
            queries,
            a.QAt(sample, head) + first * a.q_stride(),
            a.YAt(sample, head) + first * a.y_stride(),
            a.StatisticsAt(sample, head) + first,
            a.drops ? a.MaskKey(*position_, sample, head) : 0};
  }

  // Notes the keys that each query of a strip sees, and returns their union. The lanes past the
  // last query repeat it. A head's strips must come in order.
  Range FindSeenKeys(int64_t sample, int64_t first) {
    for (int64_t lane = 0; lane < kStrip; ++lane) {
      const int64_t query = std::min(first + lane, a.length - 1);
      if (query == segment_.end) {
        const int32_t* const ids = segment_ids_ + sample * a.length;
        const auto differs = [&](int32_t id) { return id != ids[query]; };
        segment_ = {query, std::find_if(ids + query, ids + a.length, differs) - ids};
      }
      seen_begins_[lane] = std::max(segment_.begin, query - a.behind());
      seen_ends_[lane] = std::min(segment_.end, query + a.ahead() + 1);
    }
    return {seen_begins_.front(), seen_ends_.back()};
  }

  // Returns the highest bias that is sure to give a key no weight. A finite one does so only beside
  // a far higher one, which masks have at an end of the row or on the diagonal.
  float MaskingBias(const Strip& s, const float* bias) const {
    constexpr float kFarBelow = -1e30F;
    for (int64_t query = 0; query < s.queries; ++query, bias += a.bias_query_stride) {
      const auto is_higher = [&](int64_t key) { return bias[key] > kFarBelow / 2; };
      if (!is_higher(seen_begins_[query]) && !is_higher(seen_ends_[query] - 1) &&
          !is_higher(s.first + query)) {
        return kHidden;
      }
    }
    return kFarBelow;
  }

  // Narrows the keys that a strip sees to those that its bias leaves, and sets Strip::bias.
  HWY_NOINLINE HWY_FLATTEN void ReadBias(int64_t head, Strip& s) {
    const int64_t stride = a.bias_query_stride;
    const int64_t rows = stride == 0 ? 1 : s.queries;
    s.bias = bias_ + a.BiasAt(head / a.heads, head % a.heads) + s.first * stride;
    const Real masking = Splat(MaskingBias(s, s.bias));
    Range left = {s.keys.end, s.keys.begin};
    int64_t zeros = 0;
    ForEachVector(s.keys, [&](auto lanes) HWY_ATTR {
      const auto exists = hn::FirstN(kReals, lanes.count);
      auto is_masked = exists;
      auto is_zero = exists;
      for (int64_t row = 0; row < rows; ++row) {
        const Real bias = lanes.Load(s.bias + row * stride);
        is_masked = hn::And(is_masked, bias <= masking);
        is_zero = hn::And(is_zero, bias == Splat(0));
      }
      zeros += hn::CountTrue(kReals, is_zero);
      const auto is_left = hn::AndNot(is_masked, exists);
      if (hn::AllFalse(kReals, is_left)) return;
      left = {std::min<int64_t>(left.begin, lanes.at + hn::FindFirstTrue(kReals, is_left)),
              lanes.at + hn::FindLastTrue(kReals, is_left) + 1};
    });
    // One key always stays, so that the products write their results.
    s.keys = left.size() > 0 ? left : Range{s.keys.begin, s.keys.begin + 1};
    if (zeros == s.keys.size()) s.bias = nullptr;
    for (auto* bounds : {&seen_begins_, &seen_ends_}) {
      for (int32_t& bound : *bounds) bound = std::clamp<int64_t>(bound, s.keys.begin, s.keys.end);
    }
  }

  // Scales a block's scores, adds the bias, and takes away each query's entry of `peaks`.
  HWY_NOINLINE HWY_FLATTEN void AddBias(const Strip& s, Range keys, const ByQuery& peaks) const {
    const Real scale = Splat(a.scale);
    const auto add = [&, scores = Part(m.scores)](Real bias, int64_t key, int64_t lane) HWY_ATTR {
      float* const at = scores + key * kScoreStride + lane;
      hn::StoreU(hn::MulAdd(hn::LoadU(kReals, at), scale, bias) - hn::LoadU(kReals, &peaks[lane]),
                 kReals, at);
    };
    const float* const bias = s.bias + keys.begin;
    const int64_t count = std::min(keys.end, a.length) - keys.begin;
    if (a.bias_query_stride > 0) {
      return ForEachColumnVector(bias, a.bias_query_stride, s.queries, count,
                                 [&](Real values, int64_t key, auto lanes)
                                     HWY_ATTR { add(values, key, lanes.at); });
    }
    for (int64_t key = 0; key < count; ++key) {
      for (int64_t lane = 0; lane < kStrip; lane += kLanes) add(Splat(bias[key]), key, lane);
    }
  }

  // Returns the factor that softmax has yet to apply to the scores.
  float ScaleOf(const Strip& s) const { return s.bias != nullptr ? 1 : a.scale; }

  void Expect(int64_t head) {
    const Strip s = StripAt(head, 0);
    ahead_.Add(in_.q + s.q_at, a.q_stride(), a.head_dim);
    if (head % a.group() == 0) {
      for (const Operand* kv : {in_.k, in_.v})
        ahead_.Add(kv + KvAt(head), a.kv_stride(), a.head_dim);
    }
    if (for_gradient) {
      for (const Operand* like_y : {dy_, y_}) ahead_.Add(like_y + s.y_at, a.y_stride(), a.head_dim);
    } else {
      ahead_.Add(out_ + s.y_at, a.y_stride(), a.head_dim);
    }
    // Softmax ticks once for each pair of keys and vector of queries.
    ahead_.Start(a.length, DivideRoundingUp(a.length * a.window, (a.causal ? 4 : 2) * kLanes));
  }

  int64_t PeaksOf(const Strip& s) const { return a.PeaksAt(0, 0) + s.statistics_at; }

  static Range BlockAt(const Strip& s, int64_t key) {
    return {key, std::min(key + kBlockKeys, s.keys.end)};
  }

  void Forward(const Strip& s) {
    products_.LoadStrip(kQueries, in_.q + s.q_at, a.q_stride(), s.queries);
    ByQuery peaks, sums{};
    // The peaks start finite, because a query may see nothing of the first block.
    peaks.fill(std::numeric_limits<float>::lowest());
    for (int64_t key = s.keys.begin; key < s.keys.end; key += kBlockKeys) {
      const Range keys = BlockAt(s, key);
      products_.SumOverFeatures(keys, m.keys, kQueries, m.scores);
      if (s.bias != nullptr) AddBias(s, keys, {});
      for (int64_t lane = 0; lane < kStrip; lane += kLanes)
        Softmax(s, keys, lane, &peaks[lane], &sums[lane]);
      products_.SumOverKeys(keys, /*adds=*/key > s.keys.begin);
    }
    ByQuery factors;
    ForEachVector({0, s.queries}, [&](auto lanes) HWY_ATTR {
      Real sum = lanes.Padded(lanes.Load(sums.data()), Splat(1));
      Real peak = lanes.Load(peaks.data());
      if (a.biased) {
        const auto sees_nothing = sum == Splat(0);
        sum = hn::IfThenElse(sees_nothing, Splat(1), sum);
        peak = hn::IfThenZeroElse(sees_nothing, peak);
        // Without a bias to add, the statistic can hold the peak too.
        lanes.Store(s.bias != nullptr ? peak : Splat(0), new_statistics_ + PeaksOf(s));
        if (s.bias != nullptr) peak = Splat(0);
      }
      lanes.Store(Splat(1) / sum, factors.data());
      // Highway's Log turns NaN into a number.
      const Real log = hn::IfThenElse(hn::IsNaN(sum), sum, hn::Log(kReals, sum));
      lanes.Store(hn::MulAdd(peak, Splat(a.scale), log), new_statistics_ + s.statistics_at);
    });
    StoreStrip(Part(m.result), kStrip, a.head_dim, std::span(factors).first(s.queries),
               out_ + s.y_at, a.y_stride());
  }

  void Backward(const Strip& s) {
    products_.LoadStrip(kQueries, in_.q + s.q_at, a.q_stride(), s.queries);
    products_.LoadStrip(kUpstream, dy_ + s.y_at, a.y_stride(), s.queries);
    const ByQuery means = MeanGradients(s);
    ByQuery statistics{};
    std::copy_n(statistics_ + s.statistics_at, s.queries, statistics.begin());
    ByQuery peaks;
    peaks.fill(std::numeric_limits<float>::max());  // Lanes past the last query get no weights.
    if (s.bias != nullptr) std::copy_n(statistics_ + PeaksOf(s), s.queries, peaks.begin());
    for (int64_t key = s.keys.begin; key < s.keys.end; key += kBlockKeys) {
      const Range keys = BlockAt(s, key);
      products_.SumOverFeatures(keys, m.keys, kQueries, m.scores);
      products_.SumOverFeatures(keys, m.values, kUpstream, m.score_gradients);
      if (s.bias != nullptr) AddBias(s, keys, peaks);
      for (int64_t lane = 0; lane < kStrip; lane += kLanes)
        SoftmaxGradient(s, keys, lane, &statistics[lane], &means[lane]);
      products_.SumOverQueries(keys, kUpstream, m.value_sums);
      products_.SumOverQueries(keys, kQueries, m.key_sums);
      products_.SumOverKeys(keys, /*adds=*/key > s.keys.begin);
    }
    ByQuery scales;
    scales.fill(a.scale);
    StoreStrip(Part(m.result), kStrip, a.head_dim, std::span(scales).first(s.queries),
               out_ + s.q_at, a.q_stride());
  }

  // The softmax-weighted mean of a query's weight gradients equals dy . y.
  HWY_NOINLINE HWY_FLATTEN ByQuery MeanGradients(const Strip& s) const {
    ByQuery means{};
    for (int64_t query = 0; query < s.queries; ++query) {
      const int64_t at = s.y_at + query * a.y_stride();
      Real dot = Splat(0);
      ForEachVector({at, at + a.head_dim}, [&](auto lanes) HWY_ATTR {
        dot = hn::MulAdd(lanes.Load(dy_), lanes.Load(y_), dot);
      });
      means[query] = hn::ReduceSum(kReals, dot);
    }
    return means;
  }

  HWY_NOINLINE HWY_FLATTEN void StoreSums(const float* sums, float factor, FloatPtr rows) const {
    const int64_t stride = a.kv_stride();
    for (int64_t key = 0; key < a.length; ++key, sums += m.width, rows = rows + stride) {
      ForEachVector({0, a.head_dim}, [=](auto lanes) HWY_ATTR {
        lanes.Store(lanes.Load(sums) * Splat(factor), rows);
      });
    }
  }

  // Returns the keys of which the vector of queries at `lane` sees any, counted from the block's
  // first and with even bounds. Among those keys, it hides the scores that a query must not see.
  HWY_INLINE Range Mask(const Strip& s, Range keys, int64_t lane) const {
    const auto in_block = [&](int64_t key) {
      return std::clamp<int64_t>(key - keys.begin, 0, keys.size());
    };
    const Range by_first = {in_block(seen_begins_[lane]), in_block(seen_ends_[lane])};
    const Range by_last = {in_block(seen_begins_[lane + kLanes - 1]),
                           in_block(seen_ends_[lane + kLanes - 1])};
    if (lane >= s.queries || by_first.begin == by_last.end) return {};
    const Range seen = {by_first.begin / 2 * 2, DivideRoundingUp(by_last.end, 2) * 2};

    constexpr hn::RebindToSigned<decltype(kReals)> kInts;
    const auto begins = hn::LoadU(kInts, &seen_begins_[lane]);
    const auto ends = hn::LoadU(kInts, &seen_ends_[lane]);
    float* const scores = Part(m.scores) + lane;
    for (const Range edge : {Range{seen.begin, by_last.begin}, Range{by_first.end, seen.end}}) {
      for (int64_t key = edge.begin; key < edge.end; ++key) {
        const auto at = hn::Set(kInts, keys.begin + key);
        const auto sees = hn::RebindMask(kReals, hn::AndNot(at < begins, at < ends));
        float* const row = scores + key * kScoreStride;
        hn::StoreU(hn::IfThenElse(sees, hn::LoadU(kReals, row), Splat(kHidden)), kReals, row);
      }
    }
    return seen;
  }

  // Calls visit(key) for the even keys of a block that lie outside `seen`.
  template <typename Visit>
  static HWY_INLINE void ForEachUnseenPair(Range keys, Range seen, Visit visit) {
    for (int64_t key = 0; key < seen.begin; key += 2) visit(key);
    for (int64_t key = seen.end; key < keys.size(); key += 2) visit(key);
  }

  // Turns a block's scores into weights that are relative to the highest score so far, and adds
  // them to `sums`. What earlier blocks have summed shrinks to match.
  HWY_NOINLINE HWY_FLATTEN void Softmax(const Strip& s, Range keys, int64_t lane, float* peaks,
                                        float* sums) {
    const Range seen = Mask(s, keys, lane);
    const auto writer = products_.WriterAt(lane);
    ForEachUnseenPair(keys, seen,
                      [&](int64_t key) HWY_ATTR { writer.Weights(key, Splat(0), Splat(0)); });
    if (seen.size() == 0) return;

    const auto score = [scores = Part(m.scores) + lane](int64_t key)
                           HWY_ATTR { return hn::LoadU(kReals, scores + key * kScoreStride); };
    const Real earlier_peak = hn::LoadU(kReals, peaks);
    Real peak = earlier_peak;
    for (int64_t key = seen.begin; key < seen.end; key += 2)
      peak = hn::Max(peak, hn::Max(score(key), score(key + 1)));
    const Real scale = Splat(ScaleOf(s));
    const WeightDropout dropout = {a, s.mask_key, s.first + lane, keys.begin};
    Real sum = Splat(0);
    for (int64_t key = seen.begin; key < seen.end; key += 2) {
      const Real even = Weight((score(key) - peak) * scale);
      const Real odd = Weight((score(key + 1) - peak) * scale);
      sum = sum + (even + odd);
      writer.Weights(key, dropout.Apply(key, even), dropout.Apply(key + 1, odd));
      ahead_.Tick();
    }
    if (keys.begin > s.keys.begin) {
      const Real shrink = Weight((earlier_peak - peak) * scale);
      sum = hn::MulAdd(hn::LoadU(kReals, sums), shrink, sum);
      float* const result = Part(m.result) + lane;
      for (int64_t at = 0, end = a.head_dim * kStrip; at < end; at += kStrip)
        hn::StoreU(hn::LoadU(kReals, result + at) * shrink, kReals, result + at);
    }
    hn::StoreU(peak, kReals, peaks);
    hn::StoreU(sum, kReals, sums);
  }

  // Turns a block's scores into weights, and the weights' gradients into the scores' gradients.
  HWY_NOINLINE HWY_FLATTEN void SoftmaxGradient(const Strip& s, Range keys, int64_t lane,
                                                const float* statistics, const float* means) {
    const Range seen = Mask(s, keys, lane);
    const auto writer = products_.WriterAt(lane);
    const float* scores = Part(m.scores) + lane;
    const float* weight_gradients = Part(m.score_gradients) + lane;
    const Real scale = Splat(ScaleOf(s));
    const Real statistic = hn::LoadU(kReals, statistics);
    const Real mean = hn::LoadU(kReals, means);
    const WeightDropout dropout = {a, s.mask_key, s.first + lane, keys.begin};
    for (int64_t key = seen.begin; key < seen.end; key += 2) {
      Reals<2> kept, gradients;
      Unroll<2>([&](int i) HWY_ATTR {
        const int64_t at = (key + i) * kScoreStride;
        const Real weight = Weight(hn::MulSub(hn::LoadU(kReals, scores + at), scale, statistic));
        kept[i] = dropout.Apply(key + i, weight);
        gradients[i] = hn::MulSub(kept[i], hn::LoadU(kReals, weight_gradients + at), weight * mean);
      });
      writer.WeightsForGradient(key, kept[0], kept[1]);
      writer.ScoreGradients(key, gradients[0], gradients[1]);
      ahead_.Tick();
    }
    ForEachUnseenPair(keys, seen, [&](int64_t key) HWY_ATTR {
      writer.WeightsForGradient(key, Splat(0), Splat(0));
      writer.ScoreGradients(key, Splat(0), Splat(0));
    });
  }

  Products products_;
  const Qkv<const Operand> in_;
  const DrawPosition* position_ = nullptr;
  const int32_t* segment_ids_ = nullptr;
  const float* bias_ = nullptr;
  Range segment_;  // That of the last query so far.
  std::array<int32_t, kStrip> seen_begins_{}, seen_ends_{};
  FloatPtr out_;  // y, or the queries' gradient.
  float* new_statistics_ = nullptr;
  // Only the gradient has these.
  const Operand* dy_ = nullptr;
  const Operand* y_ = nullptr;
  const float* statistics_ = nullptr;
  FloatPtr dk_, dv_;
  Lookahead ahead_;
};

void RunHeads(const AttentionPlan& plan, const KernelArgs& args, Teammate own, Range heads) {
  const HeadScratch scratch = {plan.attention, plan.memory, plan.for_gradient, own.scratch,
                               plan.rounds ? &plan.products[own.index] : nullptr};
  plan.rounds ? Heads<Bf16Products>(scratch, args).Run(heads)
              : Heads<Float32Products>(scratch, args).Run(heads);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(RunHeads);

KernelOrError PrepareAttention(const KernelSetup& setup, bool for_gradient) {
  const Attention a = DescribeAttention(setup.inputs, setup.attrs);
  // One thread sums a group's gradients for its keys and values.
  const int64_t heads_per_item = for_gradient ? a.group() : 1;
  const int64_t items = a.samples * a.heads / heads_per_item;
  const int64_t team =
      TeamSize(setup, {items, heads_per_item * a.length * (a.length + a.head_dim)});
  LS_TRY_ASSIGN(AttentionPlan plan,
                AttentionPlan::Create(a, for_gradient, setup.attrs.Has(Autocast::kRounds), team));
  const int64_t floats = plan.memory.size;
  return TeamKernel(
      setup, {team, floats, [=, plan = std::move(plan)](const KernelArgs& args, Teammate own) {
                const Range share = EvenShare(items, own.team, own.index);
                HWY_DYNAMIC_DISPATCH(RunHeads)(
                    plan, args, own, {share.begin * heads_per_item, share.end * heads_per_item});
              }});
}

}  // namespace

void RegisterAttention(Registry& registry) {
  AddKernel(
      registry, "attention",
      [](const KernelSetup& setup) { return PrepareAttention(setup, false); }, KernelTypes::kMixed);
  AddKernel(
      registry, "attention_grad",
      [](const KernelSetup& setup) { return PrepareAttention(setup, true); }, KernelTypes::kMixed);
}

}  // namespace lockstep::cpu
#endif
