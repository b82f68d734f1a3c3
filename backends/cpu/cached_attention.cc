// Attention over a key-value cache, a page at a time, with the online softmax. The work's cuts
// depend only on the shapes, so the bits do not depend on the number of threads.

#include "ops/cached_attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backends/cpu/gemm.h"
#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/cached_attention.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// Turns one query's scores for a page into weights relative to `peak`, the highest score so far.
// The earlier pages' `total` of weights and `sums` of values follow if the peak rises.
HWY_FLATTEN void WeighPage(float* scores, Range visible, float& peak, float& total, float* sums,
                           int64_t features) {
  std::fill(scores, scores + visible.begin, 0.0F);
  std::fill(scores + visible.end, scores + CachedAttention::kPage, 0.0F);
  Real highest = Splat(peak);
  ForEachVector(visible, [&](auto lanes) HWY_ATTR {
    highest = hn::Max(highest, lanes.Padded(lanes.Load(scores), highest));
  });
  highest = hn::MaxOfLanes(kReals, highest);
  Real added = Splat(0);
  ForEachVector(visible, [&](auto lanes) HWY_ATTR {
    const Real weights = Exp(lanes.Load(scores) - highest);
    lanes.Store(weights, scores);
    added = added + lanes.Padded(weights, Splat(0));
  });
  if (hn::GetLane(highest) > peak) {
    const Real shrink = Exp(Splat(peak) - highest);
    ForEachVector({0, features},
                  [&](auto lanes) HWY_ATTR { lanes.Store(lanes.Load(sums) * shrink, sums); });
    total *= hn::GetLane(shrink);
    peak = hn::GetLane(highest);
  }
  total += hn::ReduceSum(kReals, added);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(WeighPage);

constexpr int64_t kPage = CachedAttention::kPage;

int64_t StartOf(const CachedAttention& a, const KernelArgs& args) {
  const int64_t start = *args.in<int32_t>(1);
  CHECK(start >= 0 && start + a.length <= a.capacity) << "no room in the cache at " << start;
  return start;
}

KernelOrError PrepareExtend(const KernelSetup& setup) {
  const CachedAttention a = DescribeCachedAttention(setup.inputs, setup.attrs);
  const auto extend = [a](const KernelArgs& args, Range kv_heads) {
    const int64_t start = StartOf(a, args);
    float* const cache = args.out(0);
    for (int64_t head = kv_heads.begin; head < kv_heads.end; ++head) {
      for (int64_t page = 0; cache != args.in(0) && page < a.capacity / kPage; ++page) {
        const int64_t at = a.KeysAt(page, head);
        std::copy_n(args.in(0) + at, a.head_floats(), cache + at);
      }
      for (int64_t i = 0; i < a.length; ++i) {
        const int64_t from = i * a.kv_stride() + head * a.head_dim;
        const float* k = args.in(2) + a.k_offset() + from;
        const float* v = args.in(args.inputs.size() - 1) + a.v_offset() + from;
        const auto [page, slot] = std::div(start + i, kPage);
        float* const keys = cache + a.KeysAt(page, head) + slot;
        for (int64_t d = 0; d < a.head_dim; ++d) keys[d * kPage] = k[d];
        std::copy_n(v, a.head_dim, cache + a.ValuesAt(page, head) + slot * a.value_stride());
      }
    }
  };
  return ParallelKernel(setup, {a.kv_heads, 2 * a.length * a.head_dim}, extend);
}

// The scratch memory has a *record* for each query and part.
class CacheReader {
 public:
  explicit CacheReader(const CachedAttention& a)
      : a_(a),
        strips_(DivideRoundingUp(a.queries(), kStrip)),
        parts_(a.length == 1 ? DivideRoundingUp(kLeastItems, a.kv_heads * strips_) : 1) {}

  Work work() const {
    return {a_.kv_heads * strips_ * parts_, std::min(a_.queries(), kStrip) * a_.head_dim * kPage,
            a_.kv_heads * parts_ * a_.queries() * record_floats() * sizeof(float)};
  }

  void Attend(const KernelArgs& args, Range items) const {
    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t kv_head = item / parts_ / strips_;
      const int64_t first = item / parts_ % strips_ * kStrip;
      const Range strip = {first, std::min(first + kStrip, a_.queries())};
      AttendToPart(args, kv_head, strip, item % parts_);
      if (parts_ == 1) Merge(args, kv_head, strip);
    }
  }

  void Finish(const KernelArgs& args) const {
    for (int64_t kv_head = 0; parts_ > 1 && kv_head < a_.kv_heads; ++kv_head)
      Merge(args, kv_head, {0, a_.queries()});
  }

 private:
  static constexpr int64_t kStrip = 48;
  static constexpr int64_t kLeastItems = 24;

  struct Record {
    float* query;  // Multiplied by the scale.
    float* sums;   // Of the values times their weights.
    float& peak;
    float& total;  // Of the weights. It is 0 if the query sees nothing in this part.
  };

  int64_t record_floats() const { return 2 * a_.value_stride() + kWidestVector; }
  Record RecordOf(const KernelArgs& args, int64_t kv_head, int64_t part, int64_t query) const {
    float* const at = static_cast<float*>(args.scratch) +
                      ((kv_head * parts_ + part) * a_.queries() + query) * record_floats();
    const int64_t width = a_.value_stride();
    return {at, at + width, at[2 * width], at[2 * width + 1]};
  }

  void AttendToPart(const KernelArgs& args, int64_t kv_head, Range strip, int64_t part) const {
    const int64_t start = StartOf(a_, args);
    const Range pages = a_.PagesOf(start, strip, parts_, part);
    for (int64_t query = strip.begin; query < strip.end; ++query) {
      const Record own = RecordOf(args, kv_head, part, query);
      own.peak = std::numeric_limits<float>::lowest();
      own.total = 0;
      if (pages.size() == 0) continue;
      const float* q = args.in(2) + a_.QAt(kv_head, query);
      std::transform(q, q + a_.head_dim, own.query, [&](float x) { return x * a_.scale; });
      std::fill_n(own.sums, a_.head_dim, 0.0F);
    }
    const Record first = RecordOf(args, kv_head, part, strip.begin);
    const int64_t end = a_.Visible(start, strip.end - 1).end;
    alignas(64) std::array<float, kStrip * kPage> scores;
    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const float* keys = args.in(0) + a_.KeysAt(page, kv_head);
      const float* values = args.in(0) + a_.ValuesAt(page, kv_head);
      const int64_t written = std::min(kPage, end - page * kPage);
      MultiplyInCache({strip.size(),
                       kPage,
                       a_.head_dim,
                       {first.query, record_floats()},
                       {keys, kPage},
                       scores.data(),
                       kPage},
                      {values, static_cast<size_t>(written * a_.value_stride())});
      const auto in_page = [&](int64_t at) {
        return std::clamp<int64_t>(at - page * kPage, 0, kPage);
      };
      for (int64_t query = strip.begin; query < strip.end; ++query) {
        const Record own = RecordOf(args, kv_head, part, query);
        const Range visible = a_.Visible(start, query);
        HWY_DYNAMIC_DISPATCH(WeighPage)(&scores[(query - strip.begin) * kPage],
                                        {in_page(visible.begin), in_page(visible.end)}, own.peak,
                                        own.total, own.sums, a_.head_dim);
      }
      std::span<const float> next_keys;  // They may be the next part's.
      if ((page + 1) * kPage < end)
        next_keys = {args.in(0) + a_.KeysAt(page + 1, kv_head), static_cast<size_t>(values - keys)};
      MultiplyInCache({strip.size(),
                       a_.head_dim,
                       written,
                       {scores.data(), kPage},
                       {values, a_.value_stride()},
                       first.sums,
                       record_floats(),
                       /*adds=*/true},
                      next_keys);
    }
  }

  void Merge(const KernelArgs& args, int64_t kv_head, Range queries) const {
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      float peak = std::numeric_limits<float>::lowest();
      for (int64_t part = 0; part < parts_; ++part)
        peak = std::max(peak, RecordOf(args, kv_head, part, query).peak);
      const std::span y(args.out(0) + a_.ResultOf(kv_head, query) * a_.head_dim, a_.head_dim);
      std::ranges::fill(y, 0.0F);
      float total = 0;
      for (int64_t part = 0; part < parts_; ++part) {
        const Record own = RecordOf(args, kv_head, part, query);
        if (own.total == 0) continue;
        const float share = std::exp(own.peak - peak);
        total += share * own.total;
        for (size_t d = 0; d < y.size(); ++d) y[d] += share * own.sums[d];
      }
      for (float& feature : y) feature /= total;
    }
  }

  CachedAttention a_;
  int64_t strips_;
  int64_t parts_;
};

KernelOrError PrepareCachedAttention(const KernelSetup& setup) {
  const CacheReader reader(DescribeCachedAttention(setup.inputs, setup.attrs));
  return ParallelKernel(
      setup, reader.work(),
      [=](const KernelArgs& args, Range items) { reader.Attend(args, items); },
      [=](const KernelArgs& args) { reader.Finish(args); });
}

}  // namespace

void RegisterCachedAttention(Registry& registry) {
  AddKernel(registry, "extend_cache", PrepareExtend);
  AddKernel(registry, "cached_attention", PrepareCachedAttention);
}

}  // namespace lockstep::cpu
#endif
