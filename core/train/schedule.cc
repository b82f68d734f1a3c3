#include "core/train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep {

double Schedule::RateAt(int64_t step, double lr, int64_t run_steps) const {
  if (step <= warmup_steps) return lr * static_cast<double>(step) / warmup_steps;
  const int64_t elapsed = step - warmup_steps - 1;
  const int64_t length = total_steps.value_or(run_steps) - warmup_steps;
  const double progress = elapsed >= length ? 1 : static_cast<double>(elapsed) / length;
  switch (decay) {
    case Decay::kConstant:
      break;
    case Decay::kLinear:
      return std::lerp(lr, min_lr, progress);
    case Decay::kCosine:
      return std::lerp(min_lr, lr, (1 + std::cos(std::numbers::pi * progress)) / 2);
    case Decay::kStep: {
      const int64_t decays = elapsed / step_size;
      return std::max(min_lr, lr * std::pow(gamma, decays));
    }
  }
  return lr;
}

}  // namespace lockstep
