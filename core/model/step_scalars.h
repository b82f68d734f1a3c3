#ifndef LOCKSTEP_CORE_MODEL_STEP_SCALARS_H_
#define LOCKSTEP_CORE_MODEL_STEP_SCALARS_H_

namespace lockstep {

// What changes from one commit to the next. A graph sees it as float64 [3].
struct StepScalars {
  double lr;
  double gradient_scale;  // Turns the summed gradient into the mean, and clips it.
  double step;            // From 1, not counting those that were skipped.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_MODEL_STEP_SCALARS_H_
