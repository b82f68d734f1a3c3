// The keys of `loss`, `optimizer`, `schedule`, `train` and `checkpoint`.

#include "core/train/evaluation.h"
#include "core/train/job.h"
#include "launcher/job_file/key_helpers.h"

namespace lockstep {
namespace {

// The mode is left out of job.yaml unless it was given, so that it follows a --set of the metric.
Keys MetricAndMode() {
  return {
      {{Choice("metric", {kEvalMetrics.begin(), kEvalMetrics.end()}), "What is compared."},
       {Word("mode", {"min", "max"}), "Which is better: min for a loss or an error, else max."}}};
}

}  // namespace

Keys LossKeys(const Params& own) { return WithOwn({{{TypeParam()}}}, own); }

Keys OptimizerKeys(const Params& own) {
  return WithOwn({{{TypeParam()},
                   {Optional("no_decay", kStrings), "Globs on tensors that get no weight decay."}},
                  {{"groups", "Tensors that have their own lr or weight_decay."}}},
                 own);
}

Keys GroupKeys() {
  return {{{Required("match", kStrings), "Globs on the names of the group's tensors."},
           {Optional("lr", kFloat, kNonNegative), "The schedule applies to it too."},
           {Optional("weight_decay", kFloat, kNonNegative), "no_decay takes precedence."}}};
}

// The words are in the order of Schedule::Decay.
Param ScheduleTypeParam() { return Choice("type", {"constant", "linear", "cosine", "step"}); }

Keys ScheduleKeys(const std::string& type) {
  Keys keys = {{{ScheduleTypeParam()},
                {{"warmup_steps", kInt, 0, kSizeOrZero}, "The rate rises from 0 over these."},
                {Optional("warmup_ratio", kFloat, kZeroToOne),
                 "In place of warmup_steps, their share of all steps."}}};
  if (type == "constant") return keys;
  keys.settings.push_back({{"min_lr", kFloat, 0.0, kNonNegative}, "The rate falls no lower."});
  if (type == "step") {
    keys.settings.push_back({Required("step_size", kInt, kSize), "Steps between two falls."});
    keys.settings.push_back({{"gamma", kFloat, 0.1, kPositive}, "The factor of each fall."});
  } else {
    keys.settings.push_back({Optional("total_steps", kInt, kSize),
                             "Where the fall ends; by default at the end of the run."});
  }
  return keys;
}

Keys TrainKeys() {
  return {
      {{Required("batch_size", kInt, kSize), "The global batch, for all ranks together."},
       {Optional("epochs", kInt, kSize), "The run's length, in passes over the data."},
       {Optional("steps", kInt, kSize), "The run's length, in place of epochs."},
       {Optional("clip_grad_norm", kFloat, kPositive), "Limits the whole gradient's norm."},
       {Optional("eval_every_steps", kInt, kSize), "By default, after each epoch."},
       {Flag("reproducible", false),
        "The same bits on any number of ranks. Needs micro_batch_size."},
       {Choice("precision", {kPrecisionNames.begin(), kPrecisionNames.end()}),
        "bf16 keeps float32 weights. tf32 is for GPUs."},
       {{"recompute", kBool, "auto", {}, {"auto"}},
        "Saves memory by computing activations twice. auto: only if the job would not fit."},
       {{"shard", kBool, "auto", {}, {"auto"}},
        "Divides the optimizer's state and the float32 weights among the ranks. auto: only if the "
        "job would not fit."},
       {Optional("micro_batch_size", kInt, kSize),
        "The most samples that a rank takes at once. Lower it to save memory. Batch norm then "
        "takes each micro-batch alone."},
       {Optional("auto_micro_batch_size", kInt, kSize), "A run records a rank's first share here."},
       {Optional("metrics", kStrings), "More figures for each evaluation: f1, auc or top5."},
       {Optional("ema_decay", kFloat, {0, 1, /*excludes_min=*/true, /*excludes_max=*/true}),
        "Keeps a moving average of the weights, which evaluations and the results use."},
       {Optional("ema_warmup", kBool),
        "false gives the average its whole decay from the start, as in PyTorch."}},
      {{"early_stopping", "Ends the run once its evaluations have stopped improving."}}};
}

Keys EarlyStoppingKeys() {
  const EarlyStopping defaults;
  Keys keys = MetricAndMode();
  keys.settings.push_back(
      {{"patience", kInt, defaults.patience, kSize},
       "The run ends after so many evaluations in a row without an improvement."});
  keys.settings.push_back({{"min_delta", kFloat, defaults.min_delta, kNonNegative},
                           "An improvement must be greater than this."});
  return keys;
}

Keys CheckpointKeys() {
  return {{{Optional("every_steps", kInt, kSize), "Saves after every so many steps."},
           {Optional("every", kSeconds, {0.01, 1e7}),
            "Saves when this long has passed: 10m, unless every_steps is set."},
           {{"keep", kInt, CheckpointSpec().keep, kSize}, "How many of the newest to keep."}},
          {{"best", "Keeps the weights of the best evaluation as best.safetensors."}}};
}

Keys BestKeys() { return MetricAndMode(); }

}  // namespace lockstep
