// A training job as plain data. An `origin` says where the user wrote something ("job.yaml:12");
// errors about it start with that.

#ifndef LOCKSTEP_CORE_TRAIN_JOB_H_
#define LOCKSTEP_CORE_TRAIN_JOB_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/base/attrs.h"
#include "core/data/dataset.h"
#include "core/data/open/job_data.h"
#include "core/data/sampler.h"
#include "core/device/precision.h"
#include "core/model/model_spec.h"
#include "core/train/schedule.h"

namespace lockstep {

// Ends a run once `patience` evaluations in a row have not improved the metric by more than
// `min_delta`. Unless the job has checkpoint.best, this implies one with the same metric.
struct EarlyStopping {
  std::string metric = "loss";
  int64_t patience = 3;
  double min_delta = 0;
  std::optional<bool> maximize;  // Default: false for a loss or an error, and else true.
  std::string origin;
};

// An exponential moving average of the weights, which evaluations and the results then use.
struct AverageSpec {
  double decay = 0.999;
  bool warms_up = true;  // The decay of step n is at most n / (n + 9).
};

struct TrainSpec {
  int64_t batch_size = 0;                   // Of all ranks together.
  std::optional<int64_t> micro_batch_size;  // Default: a rank's whole share.
  std::optional<int64_t> epochs;            // Set either this or `steps`.
  std::optional<int64_t> steps;
  std::optional<double> clip_grad_norm;
  std::optional<int64_t> eval_every_steps;  // Default: each epoch.
  std::string origin;
  bool reproducible = false;  // The same bits on any number of ranks.
  Precision precision = Precision::kFp32;
  // A rank's share when the run began. It stands in for `micro_batch_size` wherever that changes no
  // result, so that fewer ranks need no more memory.
  std::optional<int64_t> auto_micro_batch_size;
  bool groups_follow_ranks = false;  // See SavedProgress.
  // Whether backward computes most activations again, to save memory. It changes no result. By
  // default, only a job that would not fit otherwise does.
  std::optional<bool> recompute;
  Strings metrics;  // Those to compute beside the task's own: f1, auc or top5.
  std::optional<EarlyStopping> early_stopping;
  std::optional<AverageSpec> ema;
  // Whether each rank holds only a part of the optimizer's state and of the float32 weights. It
  // changes no result. By default, only a job that would not fit otherwise does.
  std::optional<bool> shard;
};

// Which evaluation's weights to keep.
struct BestRule {
  std::string metric;  // One of kEvalMetrics.
  bool maximize = false;
  std::string origin;
};

// When to save checkpoints. One is always saved after the last step.
struct CheckpointSpec {
  std::optional<int64_t> every_steps;
  absl::Duration every = absl::Minutes(10);
  int64_t keep = 3;
  std::optional<BestRule> best;
};

struct ChecksSpec {
  bool links = true;                   // Before each group's first step.
  bool reduction = true;               // In each step.
  int64_t replicas_every_steps = 100;  // 0: only before saves.
  bool skips_nonfinite = false;
  int64_t audit_every_steps = 100;  // And before saves. 0: never.
};

// Trained tensors whose settings differ from the optimizer's own.
struct ParameterGroup {
  Patterns match;
  std::optional<double> lr;
  std::optional<double> weight_decay;
};

struct Job {
  uint64_t seed = 0;
  DataSpec data;
  ModelSpec model;
  Component loss;
  Component optimizer;
  Patterns no_decay;
  Schedule schedule;
  TrainSpec train;
  CheckpointSpec checkpoint;
  ChecksSpec checks;
  DataPosition start;  // Where a resumed run takes over.
  // The file with its frozen weights. If this is empty, they are those that the job starts from.
  std::string frozen_source;
  std::vector<ParameterGroup> parameter_groups;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_JOB_H_
