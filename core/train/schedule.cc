#include "core/train/schedule.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace lockstep {

// It rounds up, as transformers does.
int64_t Schedule::WarmupSteps(int64_t run_steps) const {
  if (!warmup_ratio) return warmup_steps;
  const auto steps = static_cast<double>(total_steps.value_or(run_steps));
  return static_cast<int64_t>(std::ceil(steps * *warmup_ratio));
}

double Schedule::RateAt(int64_t step, double lr, int64_t run_steps) const {
  const int64_t warmup = WarmupSteps(run_steps);
  if (step <= warmup) return lr * static_cast<double>(step) / warmup;
  const int64_t elapsed = step - warmup - 1;
  const int64_t length = total_steps.value_or(run_steps) - warmup;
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

std::optional<int64_t> Schedule::FirstIdleStep(int64_t run_steps) const {
  if (decay == Decay::kConstant || min_lr > 0) return std::nullopt;
  const int64_t warmup = WarmupSteps(run_steps);
  auto last = static_cast<double>(std::max(warmup, total_steps.value_or(run_steps)));
  if (decay == Decay::kStep) {
    if (gamma >= 1) return std::nullopt;
    // This decay never reaches 0, but float32 cannot add so small a part of an update to a weight.
    const double falls = std::log(std::numeric_limits<float>::epsilon()) / std::log(gamma);
    last = static_cast<double>(warmup) +
           std::max(1.0, std::ceil(falls)) * static_cast<double>(step_size);
  }
  if (last >= static_cast<double>(run_steps)) return std::nullopt;
  return static_cast<int64_t>(last) + 1;
}

}  // namespace lockstep
