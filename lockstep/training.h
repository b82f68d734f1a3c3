// Public: training from C++, with ranks as threads and no job file.

#ifndef LOCKSTEP_LOCKSTEP_TRAINING_H_
#define LOCKSTEP_LOCKSTEP_TRAINING_H_

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "lockstep/ranks.h"

// IWYU pragma: begin_exports
#include "core/tensor/safetensors.h"
#include "core/train/job.h"
#include "core/train/trainer.h"
// IWYU pragma: end_exports

namespace lockstep {

// Row-major values in the caller's memory. They must fill the shape.
TensorView ViewOf(std::span<const float> values, Shape shape);
TensorView ViewOf(std::span<const int32_t> values, Shape shape);

struct TrainOptions {
  RankOptions ranks;  // The job's `train.precision` and `train.reproducible` override these.
  // Data in memory, which is copied. A source of format npy takes these names as its paths.
  NamedTensors arrays;
  // Rank 0's thread calls these, and the others wait for it. They may be null.
  std::function<void(const StepReport&)> on_step;
  std::function<void(const EvalReport&)> on_eval;
  // A folder for checkpoints/ and best.safetensors, as the job's `checkpoint` asks. If it is empty,
  // no file is written.
  std::string output;
  // Goes on from the newest whole checkpoint in `output`, if there is one. Without this, a folder
  // that holds one is refused.
  bool resume = false;
};

struct TrainedModel {
  // The bytes of a model.safetensors, which ParseSafetensors reads. With early stopping, they are
  // the best evaluation's weights.
  std::string weights;
  std::optional<EvalReport> eval;  // The last one, if the job has `data.eval`.
  Strings notes;                   // What `lockstep train` would say of the job.
};

// Gives the weights that `lockstep train` gives for the same job, by the same loop and with the
// same checks. But it repairs nothing: whatever a check finds is an error. If `output` cannot be
// written, the run goes on in a rescue folder, which the notes name. A checkpoint that no folder
// takes is an error too, except after the last step.
absl::StatusOr<TrainedModel> TrainOnThreads(const Registry& registry, const Job& job,
                                            const TrainOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LOCKSTEP_TRAINING_H_
