#ifndef LOCKSTEP_CORE_MODEL_LOSS_TOTALS_H_
#define LOCKSTEP_CORE_MODEL_LOSS_TOTALS_H_

#include <cstdint>

namespace lockstep {

// What a loss adds up. A graph sees it as float64 [5].
struct LossTotals {
  double samples = 0;
  double targets = 0;  // The number of targets that count toward the loss.
  double loss = 0;
  double correct = 0;
  double absolute_error = 0;

  static constexpr int64_t kCount = 5;
  double Mean(double total) const { return targets > 0 ? total / targets : 0; }
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_LOSS_TOTALS_H_
