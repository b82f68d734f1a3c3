#ifndef LOCKSTEP_CORE_MODEL_STEP_SCALARS_H_
#define LOCKSTEP_CORE_MODEL_STEP_SCALARS_H_

namespace lockstep {

// The optimizer's inputs that change from step to step. A graph sees them as float64 [3].
struct StepScalars {
  double lr;
  double gradient_scale;  // Turns the summed gradient into the mean, and clips it.
  double step;            // Counts from 1, and leaves out skipped steps.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_STEP_SCALARS_H_
