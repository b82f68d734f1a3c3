// One rank's part in training or evaluating a model.

#ifndef LOCKSTEP_CORE_TRAIN_TRAINER_H_
#define LOCKSTEP_CORE_TRAIN_TRAINER_H_

#include <memory>
#include <optional>
#include <string>

#include "core/train/batch_runner.h"
#include "core/train/mirrored_variables.h"

namespace lockstep {

struct StepReport {
  int64_t step;
  int64_t epoch;
  double loss;  // Before the step's update.
  double lr;
  double grad_norm;  // Before clipping.
  int64_t samples;
};

struct EvalReport {
  int64_t step;  // The steps taken before it.
  double loss;
  int64_t samples;
  std::optional<double> accuracy;
  std::optional<double> mae;
  std::optional<double> rmse;
};

struct TrainerOptions {
  // Whether buckets are reduced while backward goes on. By default they are on devices that
  // compute apart from the host's cores.
  std::optional<bool> overlaps;
};

// Every call is collective, and gives the same answer on every rank. After an error the trainer
// can only be destroyed.
class Trainer {
 public:
  // Prepares every kernel, allocates all memory and mirrors the weights. The plan and the
  // context's parts must outlive the trainer.
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(const JobPlan& plan,
                                                         const RankContext& rank,
                                                         TrainerOptions options = {});
  ~Trainer();

  int64_t steps_done() const { return steps_done_; }

  // Allocates nothing. OUT_OF_RANGE, with the state untouched, if the loss or the gradient is not
  // finite.
  absl::StatusOr<StepReport> Step();

  absl::StatusOr<EvalReport> Evaluate();

  // The weights, once every rank is seen to hold the same.
  absl::StatusOr<HostWeights> ReadWeights();

 private:
  Trainer(const JobPlan& plan, const RankContext& rank) : plan_(plan), rank_(rank) {}
  absl::Status PrepareTraining(bool overlaps);
  absl::Status AllocateWorkspace();
  absl::StatusOr<double> SummedGradientNorm();
  absl::Status Commit(const StepScalars& scalars);

  const JobPlan& plan_;
  const RankContext rank_;
  std::unique_ptr<Stream> stream_;
  Buffer workspace_;
  MirroredVariables variables_;
  std::unique_ptr<BatchRunner> training_;
  std::unique_ptr<BatchRunner> evaluation_;

  Program norm_;
  Program commit_;
  Region optimizer_state_;
  Region squared_norm_;
  Region scalars_;
  std::vector<Region*> commit_ports_;
  int64_t steps_done_ = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_TRAINER_H_
