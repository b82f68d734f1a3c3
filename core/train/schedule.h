#ifndef LOCKSTEP_CORE_TRAIN_SCHEDULE_H_
#define LOCKSTEP_CORE_TRAIN_SCHEDULE_H_

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep {

// How the learning rate changes: a linear warm-up, then a decay.
struct Schedule {
  enum class Decay { kConstant, kLinear, kCosine, kStep };

  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  double min_lr = 0;
  std::optional<int64_t> total_steps;  // Default: the run's length.
  int64_t step_size = 1;               // kStep multiplies by gamma every step_size steps.
  double gamma = 0.1;
  std::string origin;
  std::optional<double> warmup_ratio;  // In place of warmup_steps, as a share of total_steps.

  int64_t WarmupSteps(int64_t run_steps) const;
  // The rate at `step`, from 1, of a run of `run_steps` whose optimizer asks for `lr`.
  double RateAt(int64_t step, double lr, int64_t run_steps) const;
  // The first step of such a run from which the decay leaves no rate to speak of, if there is one.
  std::optional<int64_t> FirstIdleStep(int64_t run_steps) const;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_SCHEDULE_H_
