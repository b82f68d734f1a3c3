// Attention over a key-value cache. ops/cache_geometry.h defines pages, queries, strips and parts.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_CACHED_ATTENTION_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_CACHED_ATTENTION_H_

#include <cfloat>

#include "backends/cuda/kernels/pack.h"
#include "ops/cache_geometry.h"

namespace lockstep::cuda {

// One thread copies each feature of a new key and value.
struct ExtendCache {
  __device__ void operator()(int64_t i) const {
    const int64_t width = a.kv_heads * a.head_dim;
    const int64_t from = i / width * a.kv_stride() + i % width;
    const int64_t head = i % width / a.head_dim;
    const int64_t feature = i % a.head_dim;
    const int64_t page = (*start + i / width) / CachedAttention::kPage;
    const int64_t slot = (*start + i / width) % CachedAttention::kPage;
    cache[a.KeysAt(page, head) + feature * CachedAttention::kPage + slot] = k[from];
    cache[a.ValuesAt(page, head) + slot * a.value_stride() + feature] = v[from];
  }

  CachedAttention a;
  const int32_t* start;
  const float* k;
  const float* v;
  float* cache;
};

// What each part has found for each run of y: the sums of the weighted values, then the highest
// score, and the total of the weights relative to that.
struct PartialResults {
  constexpr int64_t floats_each() const { return head_dim + 2; }
  __device__ float* Of(int64_t result, int64_t part) const {
    return data + (result * parts + part) * floats_each();
  }

  float* data;
  int64_t parts;
  int64_t head_dim;
};

// A team takes one part of a strip, a page at a time. Each thread first scores one key, and then
// sums some features of the values, so neighbouring threads always read neighbouring addresses.
struct AttendToPages {
  static constexpr int kStrip = 4;
  static constexpr int kPage = CachedAttention::kPage;

  // A number for each query. Team::Reduce cannot align a Pack.
  struct Each {
    float of[kStrip];
  };

  template <typename Value>
  __device__ static Each EachOf(Value value) {
    Each each;
    ForLanes<kStrip>([&](int i) { each.of[i] = value(i); });
    return each;
  }

  template <typename Team>
  __device__ void operator()(int64_t item, const Team& team) const {
    __shared__ float weights[kPage][kStrip];
    const int64_t part = item % partial.parts;
    const int64_t kv_head = item / partial.parts % a.kv_heads;
    const int64_t first = item / partial.parts / a.kv_heads * kStrip;
    const int count = static_cast<int>(a.queries() - first < kStrip ? a.queries() - first : kStrip);
    // A short strip repeats its last query, and stores nothing for the copies.
    const auto query = [&](int i) { return first + (i < count ? i : count - 1); };
    const auto qs = PackOf<kStrip>([&](int i) { return q + a.QAt(kv_head, query(i)); });
    const auto visible = PackOf<kStrip>([&](int i) { return a.Visible(*start, query(i)); });
    const auto results =
        PackOf<kStrip>([&](int i) { return partial.Of(a.ResultOf(kv_head, query(i)), part); });
    const auto for_each_query = [&](auto visit) {
      ForLanes<kStrip>([&](int i) {
        if (i < count) visit(i);
      });
    };
    team.ForEach(a.head_dim, [&](int64_t d) { for_each_query([&](int i) { results[i][d] = 0; }); });

    Each peak = EachOf([](int) { return -FLT_MAX; });
    Each total = {};
    const Range pages = a.PagesOf(*start, {first, first + count}, partial.parts, part);
    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const int64_t position = page * kPage + team.rank();
      const float* const keys = cache + a.KeysAt(page, kv_head) + team.rank();
      Each scores = {};
      for (int64_t d = 0; d < a.head_dim; ++d) {
        const float feature = keys[d * kPage];
        ForLanes<kStrip>([&](int i) { scores.of[i] += qs[i][d] * feature; });
      }
      scores = EachOf([&](int i) {
        const bool sees = position >= visible[i].begin && position < visible[i].end;
        return sees ? scores.of[i] * a.scale : -INFINITY;
      });
      // The first reduction also waits for the last page's readers of `weights`, and the second for
      // this page's writers.
      const auto higher = [](const Each& x, const Each& y) {
        return EachOf([&](int i) { return fmaxf(x.of[i], y.of[i]); });
      };
      const Each new_peak = team.Reduce(higher(scores, peak), higher);
      const Each own = EachOf([&](int i) { return expf(scores.of[i] - new_peak.of[i]); });
      ForLanes<kStrip>([&](int i) { weights[team.rank()][i] = own.of[i]; });
      const Each added = team.Reduce(own, [](const Each& x, const Each& y) {
        return EachOf([&](int i) { return x.of[i] + y.of[i]; });
      });
      const Each shrink = EachOf([&](int i) { return expf(peak.of[i] - new_peak.of[i]); });
      total = EachOf([&](int i) { return total.of[i] * shrink.of[i] + added.of[i]; });
      peak = new_peak;

      const int64_t left = visible[kStrip - 1].end - page * kPage;
      const int64_t written = left < kPage ? left : kPage;
      const float* const values = cache + a.ValuesAt(page, kv_head);
      team.ForEach(a.head_dim, [&](int64_t d) {
        Each sums = {};
        for (int64_t slot = 0; slot < written; ++slot) {
          const float feature = values[slot * a.value_stride() + d];
          ForLanes<kStrip>([&](int i) { sums.of[i] += weights[slot][i] * feature; });
        }
        for_each_query([&](int i) { results[i][d] = results[i][d] * shrink.of[i] + sums.of[i]; });
      });
    }
    if (!team.leads()) return;
    for_each_query([&](int i) {
      results[i][a.head_dim] = peak.of[i];
      results[i][a.head_dim + 1] = total.of[i];
    });
  }

  CachedAttention a;
  const int32_t* start;
  const float* q;
  const float* cache;
  PartialResults partial;
};
template <>
inline constexpr int kLargestTeam<AttendToPages> = AttendToPages::kPage;

// One thread computes each element of y.
struct MergeParts {
  __device__ void operator()(int64_t i) const {
    const int64_t width = partial.head_dim;
    float peak = -FLT_MAX;
    for (int64_t part = 0; part < partial.parts; ++part)
      peak = fmaxf(peak, partial.Of(i / width, part)[width]);
    float sum = 0;
    float total = 0;
    for (int64_t part = 0; part < partial.parts; ++part) {
      const float* const own = partial.Of(i / width, part);
      const float share = expf(own[width] - peak);
      sum += share * own[i % width];
      total += share * own[width + 1];
    }
    y[i] = sum / total;
  }

  PartialResults partial;
  float* y;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_CACHED_ATTENTION_H_
