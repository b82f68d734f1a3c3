// Each team scores one part of the predictions, and SumTotals adds the parts up. The gradient is
// null if it is not wanted, and may be the same memory as the predictions.

#ifndef LOCKSTEP_BACKENDS_CUDA_KERNELS_LOSSES_H_
#define LOCKSTEP_BACKENDS_CUDA_KERNELS_LOSSES_H_

#include "backends/cuda/kernels/math.h"
#include "core/model/loss_totals.h"

namespace lockstep::cuda {

LOCKSTEP_MATH LossTotals Add(const LossTotals& a, const LossTotals& b) {
  return {0,
          a.targets + b.targets,
          a.loss + b.loss,
          a.correct + b.correct,
          a.absolute_error + b.absolute_error,
          a.weight + b.weight};
}

LOCKSTEP_MATH Tally Add(const Tally& a, const Tally& b) {
  return {a.occurrences + b.occurrences, a.predictions + b.predictions,
          a.absolute_error + b.absolute_error, a.squared_error + b.squared_error};
}

struct PointwiseLoss {
  enum class Kind { kSquaredError, kAbsoluteError, kHuber, kBinaryCrossEntropy, kGiven };
  static constexpr int64_t kPartElements = 2048;

  template <typename Team>
  __device__ void operator()(int64_t part, const Team& team) const {
    const int64_t first = part * kPartElements;
    const LossTotals totals = team.Reduce(
        elements - first < kPartElements ? elements - first : kPartElements, LossTotals(),
        [&](int64_t i) { return Score(first + i); },
        [](const LossTotals& a, const LossTotals& b) { return Add(a, b); });
    if (team.leads()) parts[part] = totals;
  }

  __device__ LossTotals Score(int64_t i) const {
    const float x = predictions[i];
    if (kind == Kind::kGiven) {
      if (gradient) Store(gradient, i, 1.0F);
      return {0, 1, x};
    }
    const float target = targets[i];
    if (kind == Kind::kBinaryCrossEntropy) return ScoreLogit(i, x, target);
    const float error = x - target;
    float slope = error + error;
    float loss = error * error;
    if (kind == Kind::kAbsoluteError) {
      slope = error == 0 ? 0 : copysignf(1, error);
      loss = Abs(error);
    } else if (kind == Kind::kHuber) {
      slope = fminf(fmaxf(error, -delta), delta);
      loss = slope * (error - 0.5F * slope);
    }
    if (gradient) Store(gradient, i, slope);
    return {0, 1, loss, 0, Abs(error)};
  }

  __device__ LossTotals ScoreLogit(int64_t i, float x, float target) const {
    const float tail = log1pf(Exp(-Abs(x)));
    float loss = Relu(x) - x * target + tail;
    float slope = Sigmoid(x) - target;
    if (pos_weights != nullptr) {
      const float yes = pos_weights[i / pos_weight_run % pos_weight_count] * target;
      const float no = 1 - target;
      loss = yes * (Relu(-x) + tail) + no * (Relu(x) + tail);
      slope = no * Sigmoid(x) - yes * Sigmoid(-x);
    }
    if (gradient) Store(gradient, i, slope);
    return {0, 1, loss, (x > 0) == (target > 0.5F) ? 1.0 : 0.0};
  }

  Kind kind;
  const float* predictions;
  const float* targets;
  FloatPtr gradient;
  LossTotals* parts;
  int64_t elements;
  float delta;
  const float* pos_weights;  // May be null.
  int64_t pos_weight_count;
  int64_t pos_weight_run;
};

struct SumTotals {
  template <typename Team>
  __device__ void operator()(int64_t, const Team& team) const {
    LossTotals sum = team.Reduce(
        count, LossTotals(), [&](int64_t i) { return parts[i]; },
        [](const LossTotals& a, const LossTotals& b) { return Add(a, b); });
    sum.samples = samples;
    if (team.leads()) *totals = sum;
  }

  const LossTotals* parts;
  int64_t count;
  double samples;
  LossTotals* totals;
};

struct TallyClasses {
  template <typename Team>
  __device__ void operator()(int64_t c, const Team& team) const {
    const Pair counts = team.Sum(rows, [&](int64_t row) {
      const int64_t target = targets[row];
      if (target == ignored || target < 0 || target >= classes) return Pair();
      return Pair{target == c ? 1.0 : 0.0, choices[row] == c ? 1.0 : 0.0};
    });
    if (team.leads()) tallies[c] = {counts.first, counts.second, 0, 0};
  }

  const int32_t* choices;
  const int32_t* targets;
  Tally* tallies;
  int64_t rows;
  int64_t classes;
  int64_t ignored;
};

struct TallyColumns {
  template <typename Team>
  __device__ void operator()(int64_t column, const Team& team) const {
    const Tally tally = team.Reduce(
        samples * positions, Tally(),
        [&](int64_t n) {
          const int64_t i = (n / positions * columns + column) * positions + n % positions;
          const float error = predictions[i] - targets[i];
          return Tally{targets[i] > 0.5F ? 1.0 : 0.0, predictions[i] > 0 ? 1.0 : 0.0, Abs(error),
                       error * error};
        },
        [](const Tally& a, const Tally& b) { return Add(a, b); });
    if (team.leads()) tallies[column] = tally;
  }

  const float* predictions;
  const float* targets;
  Tally* tallies;
  int64_t samples;
  int64_t columns;
  int64_t positions;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_KERNELS_LOSSES_H_
