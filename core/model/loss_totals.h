#ifndef LOCKSTEP_CORE_MODEL_LOSS_TOTALS_H_
#define LOCKSTEP_CORE_MODEL_LOSS_TOTALS_H_

#include <cstdint>

namespace lockstep {

// What a loss adds up. A graph sees it as float64 [kCount].
struct LossTotals {
  double samples = 0;
  double targets = 0;  // The number of targets that count toward the loss.
  double loss = 0;
  double correct = 0;
  double absolute_error = 0;
  double weight = 0;  // The sum of those targets' weights. It stays 0 unless the loss has weights.

  static constexpr int64_t kCount = 6;
  double Mean(double total) const { return targets > 0 ? total / targets : 0; }
  // The mean for the loss and its gradient.
  double WeightedMean(double total) const { return weight > 0 ? total / weight : Mean(total); }
};

// What an evaluation adds up for one class, or for one column of the targets. A graph sees a list
// of them as float64 [count, 4].
struct Tally {
  double occurrences = 0;     // The targets that are this class. In a column, those above 0.5.
  double predictions = 0;     // The outputs that choose this class. In a column, those above 0.
  double absolute_error = 0;  // These two are 0 for a class.
  double squared_error = 0;

  static constexpr int64_t kCount = 4;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_LOSS_TOTALS_H_
