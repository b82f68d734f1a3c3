// Layer norm and RMS norm, as one kernel each way. A team takes every `teams`th row. If kHolds, it
// has a thread for each pack of a row, and keeps the row in registers between its passes. Otherwise
// each pass reads the row again.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_ROW_NORM_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_ROW_NORM_H_

#include <array>

#include "backends/cuda/kernels/dropout.h"

namespace lockstep::cuda {

struct RowNormShape {
  static constexpr int kLargestTeam = 512;

  // Calls visit(column) for each of this thread's packs of a row.
  template <int N, bool kHolds, typename Team, typename Visit>
  __device__ void ForEachPack(const Team& team, Visit visit) const {
    for (int64_t column = team.rank() * N; column < columns; column += team.size() * N) {
      visit(column);
      if (kHolds) break;
    }
  }

  int64_t rows;
  int64_t columns;
  int64_t teams;
  float eps;
  float share;  // 1 / columns.
};

// A layer norm has means and variances. An RMS norm has null for the means, and its factors.
template <typename Float>
struct RowStatistics {
  Float* means;
  Float* variances_or_factors;
};

// Stores mask(x) + addend in `sum`, and normalizes it. With no mask and no addend, `sum` is null.
template <bool kHolds>
struct RowNorm {
  template <typename P, typename Team>
  __device__ void operator()(P, int64_t first_row, const Team& team) const {
    constexpr int N = P::kWidth;
    const auto for_each_pack = [&](auto visit) { shape.ForEachPack<N, kHolds>(team, visit); };
    const DrawPosition draws = mask.Position();
    Fetched<P> values, addends;
    const auto fetch = [&](int64_t at) { values = {x, at}, addends = {addend, at}; };
    if (kHolds) for_each_pack([&](int64_t c) { fetch(first_row * shape.columns + c); });

    for (int64_t row = first_row; row < shape.rows; row += shape.teams) {
      const int64_t first = row * shape.columns;
      Pack<N> held = {};
      float total = 0;
      for_each_pack([&](int64_t c) {
        if (!kHolds) fetch(first + c);
        held = mask.Apply(draws, first + c, *values) + *addends;
        if (kHolds && row + shape.teams < shape.rows)
          fetch(first + shape.teams * shape.columns + c);
        if (sum) held = Store(sum, first + c, held);
        total += SumLanes(held);
      });
      const float mean = statistics.means != nullptr ? team.Sum(total) * shape.share : 0;
      const auto deviations = [&](int64_t c) {
        const Pack<N> pack = kHolds ? held : Load<N>(sum ? ConstFloatPtr(sum) : x, first + c);
        return PackOf<N>([&](int lane) { return pack[lane] - mean; });
      };
      float squares = 0;
      for_each_pack([&](int64_t c) { squares += SumLanes(deviations(c) * deviations(c)); });
      const float variance = team.Sum(squares) * shape.share;
      const float factor = InverseDeviation(variance, shape.eps);
      for_each_pack([&](int64_t c) {
        Store(y, first + c,
              deviations(c) * factor * LoadOr<N>(1, scale, c) + LoadOr<N>(0, shift, c));
      });
      if (!team.leads()) continue;
      if (statistics.means != nullptr) statistics.means[row] = mean;
      statistics.variances_or_factors[row] = statistics.means != nullptr ? variance : factor;
    }
  }

  RowNormShape shape;
  DropoutMask mask;
  ConstFloatPtr x;
  ConstFloatPtr addend;  // This, the scale and the shift may be null.
  const float* scale;
  const float* shift;
  FloatPtr sum;
  FloatPtr y;
  RowStatistics<float> statistics;
};

// Stores dx plus an addend, and perhaps that again under a mask, as the gradient of the residual
// branch that came before the norm. dx may lie over dy.
template <bool kHolds>
struct RowNormGradient {
  // The sums over the rows that it can take on the way. The last is of the branch's gradient if
  // there is a mask, and else of dx.
  enum { kScale, kShift, kBias, kSums };

  template <typename P, typename Team>
  __device__ void operator()(P, int64_t first_row, const Team& team) const {
    constexpr int N = P::kWidth;
    const auto for_each_pack = [&](auto visit) { shape.ForEachPack<N, kHolds>(team, visit); };
    const DrawPosition draws = mask.Position();
    const bool centers = statistics.means != nullptr;
    Fetched<P> gradients, values, addends;
    const auto fetch = [&](int64_t at) {
      gradients = {dy, at}, values = {x, at}, addends = {addend, at};
    };
    if (kHolds) for_each_pack([&](int64_t c) { fetch(first_row * shape.columns + c); });
    std::array<Pack<N>, kSums> sums = {};
    const auto part = [&](int which, int64_t c) {
      return parts[which] + first_row * part_size + c;
    };
    const auto statistics_of = [&](int64_t row) {
      return PairOf<float>{centers ? statistics.means[row] : 0,
                           statistics.variances_or_factors[row]};
    };
    PairOf<float> ahead = statistics_of(first_row);

    for (int64_t row = first_row; row < shape.rows; row += shape.teams) {
      const int64_t first = row * shape.columns;
      const float mean = ahead.first;
      const float factor = centers ? InverseDeviation(ahead.second, shape.eps) : ahead.second;
      if (row + shape.teams < shape.rows) ahead = statistics_of(row + shape.teams);
      const auto add_to = [&](int which, int64_t c, const Pack<N>& terms) {
        if (kHolds) {
          sums[which] = sums[which] + terms;
        } else if (parts[which] != nullptr) {
          StorePack(part(which, c),
                    row == first_row ? terms : PackAt<N>(part(which, c), 0) + terms);
        }
      };
      Pack<N> normalized = {}, scaled = {}, added = {};
      const auto read = [&](int64_t c) {
        if (!kHolds) fetch(first + c);
        const Pack<N> pack = *values;
        normalized = PackOf<N>([&](int lane) { return (pack[lane] - mean) * factor; });
        scaled = *gradients * LoadOr<N>(1, scale, c);
        added = *addends;
      };

      PairOf<float> totals;
      for_each_pack([&](int64_t c) {
        read(c);
        add_to(kScale, c, *gradients * normalized);
        add_to(kShift, c, *gradients);
        if (kHolds && row + shape.teams < shape.rows)
          fetch(first + shape.teams * shape.columns + c);
        totals = totals + PairOf<float>{SumLanes(scaled), SumLanes(scaled * normalized)};
      });
      totals = team.Sum(totals);
      const float offset = centers ? totals.first * shape.share : 0;
      const float slope = totals.second * shape.share;
      for_each_pack([&](int64_t c) {
        if (!kHolds) read(c);
        Pack<N> result = Store(
            dx, first + c, PackOf<N>([&](int lane) {
              return (scaled[lane] - offset - normalized[lane] * slope) * factor + added[lane];
            }));
        if (branch) {
          const Pack<N> stored = Store(branch, first + c, mask.Apply(draws, first + c, result));
          if (mask.position != nullptr) result = stored;
        }
        add_to(kBias, c, result);
      });
    }
    if (!kHolds) return;
    ForLanes<kSums>([&](int which) {
      if (parts[which] != nullptr)
        for_each_pack([&](int64_t c) { StorePack(part(which, c), sums[which]); });
    });
  }

  RowNormShape shape;
  DropoutMask mask;
  ConstFloatPtr dy;
  ConstFloatPtr x;
  RowStatistics<const float> statistics;
  const float* scale;  // This, the addend and the branch may be null.
  ConstFloatPtr addend;
  FloatPtr dx;
  FloatPtr branch;
  // Where the first team puts its share of each sum, or null. The next one's is `part_size` later.
  std::array<float*, kSums> parts;
  int64_t part_size;
};

template <bool kHolds>
inline constexpr int kLargestTeam<RowNorm<kHolds>> = RowNormShape::kLargestTeam;
template <bool kHolds>
inline constexpr int kLargestTeam<RowNormGradient<kHolds>> = RowNormShape::kLargestTeam;

struct RmsWeightGradient {
  template <typename P, typename Strip>
  __device__ void operator()(P, const Strip& strip) const {
    struct Operands {
      Fetched<P> dy, x;
      float factor;
    };
    Pack<P::kWidth> sum = {};
    strip.ForEachRow([&](int64_t at) { return Operands{{dy, at}, {x, at}, factors[at / columns]}; },
                     [&](const Operands& in, int64_t) { sum = sum + *in.dy * *in.x * in.factor; });
    strip.Sum(sum, [&](int64_t c, float total) { parts[strip.part() * columns + c] = total; });
  }

  ConstFloatPtr dy;
  ConstFloatPtr x;
  const float* factors;
  int64_t columns;
  float* parts;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_ROW_NORM_H_
