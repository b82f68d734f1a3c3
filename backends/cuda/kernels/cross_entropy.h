// A team takes one row of logits. Rows lie `pitch` elements apart, which may leave padding after
// their classes.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_CROSS_ENTROPY_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_CROSS_ENTROPY_H_

#include <array>
#include <cfloat>

#include "backends/cuda/kernels/pack.h"
#include "core/model/loss_totals.h"

namespace lockstep::cuda {

// What one pass over some logits finds out: the online softmax.
struct Softmax {
  template <int N>
  __device__ void Add(const Pack<N>& x, int32_t first) {
    const float old_peak = peak;
    ForLanes<N>([&](int lane) {
      if (x[lane] > peak) peak = x[lane], peak_at = first + lane;
    });
    powers *= Exp(old_peak - peak);
    ForLanes<N>([&](int lane) { powers += Exp(x[lane] - peak); });
  }

  __device__ Softmax operator+(const Softmax& other) const {
    const bool yields = other.peak > peak || (other.peak == peak && other.peak_at < peak_at);
    const Softmax high = yields ? other : *this;
    const Softmax low = yields ? *this : other;
    return {high.peak, high.peak_at, high.powers + low.powers * Exp(low.peak - high.peak),
            logits + other.logits};
  }

  float peak = -FLT_MAX;
  int32_t peak_at = INT32_MAX;  // The first class that has the peak.
  float powers = 0;             // The sum of exp(logit - peak).
  float logits = 0;             // Their plain sum.
};

struct LogitRows {
  // Few large teams keep few rows in flight, which then fit into the cache.
  static constexpr int kLargestTeam = 1024;

  LogitRows At(ConstFloatPtr address) const { return {address, classes, pitch}; }

  // Calls visit(logits, first class) for this thread's packs, which it fetches several at a time.
  template <typename P, typename Team, typename Visit>
  __device__ void ForEachPack(int64_t row, const Team& team, Visit visit) const {
    constexpr int kAtOnce = P::kIsBf16 ? 4 : 2;
    const ConstFloatPtr own = logits + row * pitch;
    const int step = team.size() * P::kWidth;
    for (int first = team.rank() * P::kWidth; first < classes; first += kAtOnce * step) {
      std::array<Fetched<P>, kAtOnce> packs;
      ForLanes<kAtOnce>([&](int i) {
        if (first + i * step < classes) packs[i] = {own, first + i * step};
      });
      ForLanes<kAtOnce>([&](int i) {
        if (first + i * step < classes) visit(*packs[i], first + i * step);
      });
    }
  }

  template <typename P, typename Team>
  __device__ Softmax Scan(int64_t row, const Team& team) const {
    constexpr int N = P::kWidth;
    Softmax own;
    ForEachPack<P>(row, team, [&](Pack<N> x, int first) {
      if (first + N <= classes) {
        own.logits += SumLanes(x);
      } else {
        ForLanes<N>([&](int lane) {
          own.logits += first + lane < classes ? x[lane] : 0;
          if (first + lane >= classes) x[lane] = -INFINITY;
        });
      }
      own.Add(x, first);
    });
    return team.Sum(own);
  }

  ConstFloatPtr logits;
  int classes;
  int64_t pitch;
};

// The gradient is null if it is not wanted, and may be the same memory as the logits. Its pass
// finds the row still in the cache.
struct CrossEntropyRows {
  template <typename P, typename Team>
  __device__ void operator()(P, int64_t row, const Team& team) const {
    constexpr int N = P::kWidth;
    const int64_t start = row * rows.pitch;
    const int target = targets[row];
    if (target == ignored) {
      for (int c = team.rank() * N; gradient && c < rows.classes; c += team.size() * N)
        Store(gradient, start + c, Pack<N>());
      if (team.leads()) parts[row] = {};
      return;
    }
    // A label can be out of range if a file changes during a job. It yields NaN, which stops the
    // job.
    const float chosen =
        target >= 0 && target < rows.classes ? rows.logits.Get(start + target) : NAN;
    const Softmax softmax = rows.Scan<P>(row, team);
    if (weights != nullptr) return FinishWeighted(row, chosen, softmax, team);
    if (team.leads()) {
      const float mean = smoothing > 0 ? softmax.logits / static_cast<float>(rows.classes) : 0;
      const float loss = logf(softmax.powers) + (1 - smoothing) * (softmax.peak - chosen) +
                         smoothing * (softmax.peak - mean);
      parts[row] = {0, 1, loss, softmax.peak_at == target ? 1.0 : 0.0, 0};
    }
    if (!gradient) return;
    const float scale = 1 / softmax.powers;
    const float floor = smoothing / static_cast<float>(rows.classes);
    const float top = floor + (1 - smoothing);
    rows.ForEachPack<P>(row, team, [&](const Pack<N>& x, int first) {
      Store(gradient, start + first, PackOf<N>([&](int lane) {
              return Exp(x[lane] - softmax.peak) * scale - (target - first == lane ? top : floor);
            }));
    });
  }

  // The weighted and smoothed target puts `own` and `spread` on its class, and `mass` on all.
  template <typename Team>
  __device__ void FinishWeighted(int64_t row, float chosen, const Softmax& softmax,
                                 const Team& team) const {
    const int64_t start = row * rows.pitch;
    const int target = targets[row];
    const float weight = target >= 0 && target < rows.classes ? weights[target] : NAN;
    const float own = (1 - smoothing) * weight;
    const float spread = smoothing / static_cast<float>(rows.classes);
    const float mass = own + smoothing * mean_weight;
    const auto gap = [&](int64_t c) { return softmax.peak - rows.logits.Get(start + c); };
    const float gaps =
        smoothing > 0 ? team.Sum(rows.classes, [&](int64_t c) { return weights[c] * gap(c); }) : 0;
    if (team.leads()) {
      const float loss =
          mass * logf(softmax.powers) + own * (softmax.peak - chosen) + spread * gaps;
      parts[row] = {0, 1, loss, softmax.peak_at == target ? 1.0 : 0.0, 0, weight};
    }
    if (!gradient) return;
    const float scale = mass / softmax.powers;
    team.ForEach(rows.classes, [&](int64_t c) {
      Store(gradient, start + c,
            Exp(-gap(c)) * scale - spread * weights[c] - (c == target ? own : 0));
    });
  }

  bool reads_bf16() const { return AllBf16(rows.logits); }

  LogitRows rows;
  const int32_t* targets;
  FloatPtr gradient;
  LossTotals* parts;
  int64_t ignored;
  float smoothing;
  const float* weights;  // One for each class, or null.
  float mean_weight;
};
template <>
inline constexpr int kLargestTeam<CrossEntropyRows> = LogitRows::kLargestTeam;

struct ChooseClasses {
  template <typename P, typename Team>
  __device__ void operator()(P, int64_t row, const Team& team) const {
    const Softmax softmax = rows.Scan<P>(row, team);
    if (team.leads()) choices[row] = softmax.peak_at;
  }

  LogitRows rows;
  int32_t* choices;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_CROSS_ENTROPY_H_
