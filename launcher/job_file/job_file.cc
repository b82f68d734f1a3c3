#include "launcher/job_file/job_file.h"

#include <algorithm>

#include "core/collective/ladder.h"
#include "core/train/layer.h"
#include "core/train/optimizer.h"
#include "launcher/job_file/component.h"
#include "launcher/job_file/data_section.h"
#include "launcher/job_file/model_section.h"
#include "launcher/job_file/section.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

using enum ParamType;

absl::Status ReadObjective(const Registry& registry, const Section& root, Job& job) {
  Attrs all;
  LS_TRY_ASSIGN(const Section loss, root.Require("loss"));
  LS_TRY_ASSIGN(job.loss, ReadComponent<LossDef>(registry, loss, {}, all));
  LS_TRY_ASSIGN(const Section optimizer, root.Require("optimizer"));
  LS_TRY_ASSIGN(job.optimizer, ReadComponent<OptimizerDef>(registry, optimizer,
                                                           {Optional("no_decay", kStrings)}, all));
  job.no_decay = {OptionalStrings(all, "no_decay"), optimizer.OriginOf("no_decay")};
  return absl::OkStatus();
}

absl::Status ReadSchedule(const Section& root, Schedule& schedule) {
  LS_TRY_ASSIGN(Section section, root.Require("schedule"));
  const Param type = Choice("type", {"constant", "linear", "cosine", "step"});  // As in Decay.
  LS_TRY_ASSIGN(const std::string name, section.Peek(type));
  schedule.decay =
      static_cast<Schedule::Decay>(std::ranges::find(type.words, name) - type.words.begin());

  Params params = {type, {"warmup_steps", kInt, 0, kSizeOrZero}};
  if (schedule.decay != Schedule::Decay::kConstant) {
    params.push_back({"min_lr", kFloat, 0.0, kNonNegative});
  }
  if (schedule.decay == Schedule::Decay::kStep) {
    params.push_back(Required("step_size", kInt, kSize));
    params.push_back({"gamma", kFloat, 0.1, kPositive});
  } else if (schedule.decay != Schedule::Decay::kConstant) {
    params.push_back(Optional("total_steps", kInt, kSize));
  }
  LS_TRY_ASSIGN(const Attrs attrs, section.Read({params}));
  schedule.warmup_steps = attrs.GetInt("warmup_steps");
  schedule.total_steps = OptionalInt(attrs, "total_steps");
  schedule.step_size = OptionalInt(attrs, "step_size").value_or(1);
  if (attrs.Has("min_lr")) schedule.min_lr = attrs.GetFloat("min_lr");
  if (attrs.Has("gamma")) schedule.gamma = attrs.GetFloat("gamma");
  schedule.origin = section.origin();
  return absl::OkStatus();
}

absl::Status ReadTrain(const Section& root, TrainSpec& spec) {
  LS_TRY_ASSIGN(Section train, root.Require("train"));
  LS_TRY_ASSIGN(
      const Attrs attrs,
      train.Read({{Required("batch_size", kInt, kSize), Optional("epochs", kInt, kSize),
                   Optional("steps", kInt, kSize), Optional("clip_grad_norm", kFloat, kPositive),
                   Optional("eval_every_steps", kInt, kSize), Flag("reproducible", false),
                   Choice("precision", {kPrecisionNames.begin(), kPrecisionNames.end()}),
                   Optional("micro_batch_size", kInt, kSize)}}));
  if (attrs.Has("epochs") && attrs.Has("steps")) {
    return Invalid(train.OriginOf("steps"), ": train has both 'steps' and 'epochs'; keep one");
  }
  spec = {.batch_size = attrs.GetInt("batch_size"),
          .micro_batch_size = OptionalInt(attrs, "micro_batch_size"),
          .epochs = OptionalInt(attrs, "epochs"),
          .steps = OptionalInt(attrs, "steps"),
          .eval_every_steps = OptionalInt(attrs, "eval_every_steps"),
          .origin = train.origin(),
          .reproducible = attrs.GetBool("reproducible")};
  spec.precision = static_cast<Precision>(
      std::ranges::find(kPrecisionNames, attrs.GetString("precision")) - kPrecisionNames.begin());
  if (attrs.Has("clip_grad_norm")) spec.clip_grad_norm = attrs.GetFloat("clip_grad_norm");
  return absl::OkStatus();
}

absl::StatusOr<BestRule> ReadBestRule(const Section& checkpoint) {
  if (!checkpoint.Get("best")->is(YamlNode::Kind::kMap)) {
    return Invalid(checkpoint.OriginOf("best"),
                   ": write checkpoint.best as {metric: accuracy, mode: max}");
  }
  LS_TRY_ASSIGN(Section best, checkpoint.Require("best"));
  // The mode is left out of job.yaml unless it was given, so that it follows a --set of the metric.
  LS_TRY_ASSIGN(const Attrs attrs,
                best.Read({{Choice("metric", {"loss", "accuracy", "mae", "rmse"}),
                            {.name = "mode", .type = kString, .words = {"min", "max"}}}}));
  const std::string& metric = attrs.GetString("metric");
  return BestRule{metric,
                  attrs.Has("mode") ? attrs.GetString("mode") == "max" : metric == "accuracy",
                  best.origin()};
}

absl::Status ReadCheckpoint(const Section& root, CheckpointSpec& spec) {
  LS_TRY_ASSIGN(Section checkpoint, root.Require("checkpoint"));
  LS_TRY_ASSIGN(const Attrs attrs,
                checkpoint.Read({.params = {Optional("every_steps", kInt, kSize),
                                            Optional("every", kSeconds, {0.01, 1e7}),
                                            {"keep", kInt, spec.keep, kSize}},
                                 .nested = {"best"}}));
  spec.every_steps = OptionalInt(attrs, "every_steps");
  if (spec.every_steps) spec.every = absl::InfiniteDuration();
  if (attrs.Has("every")) spec.every = absl::Seconds(attrs.GetFloat("every"));
  spec.keep = attrs.GetInt("keep");
  if (checkpoint.Get("best") != nullptr) {
    LS_TRY_ASSIGN(spec.best, ReadBestRule(checkpoint));
  }
  return absl::OkStatus();
}

absl::Status ReadChecks(const Section& root, JobFile& file) {
  LS_TRY_ASSIGN(Section checks, root.Require("checks"));
  const ChecksSpec defaults;
  LS_TRY_ASSIGN(
      const Attrs attrs,
      checks.Read(
          {{Flag("links", defaults.links),
            Flag("reduction", defaults.reduction),
            {"replicas_every_steps", kInt, defaults.replicas_every_steps, kSizeOrZero},
            Choice("on_nonfinite", {"stop", "skip"}),
            {"stall_timeout", kSeconds, absl::ToDoubleSeconds(file.stall_timeout), {0.5, 1e7}}}}));
  file.job.checks = {attrs.GetBool("links"), attrs.GetBool("reduction"),
                     attrs.GetInt("replicas_every_steps"),
                     attrs.GetString("on_nonfinite") == "skip"};
  file.stall_timeout = absl::Seconds(attrs.GetFloat("stall_timeout"));
  return absl::OkStatus();
}

absl::Status ChooseCommunicators(const Registry& registry, const std::string& name, JobFile& file) {
  file.communicators = CommunicatorLadder(registry, file.device);
  file.communicator_is_named = name != "auto";
  if (!file.communicator_is_named) return absl::OkStatus();
  LS_TRY(registry.Find<CommunicatorDef>(name).status());
  if (std::ranges::count(file.communicators, name) == 0) {
    return Invalid("communicator ", name, " does not serve device ", file.device, "; use auto");
  }
  file.communicators = {name};
  return absl::OkStatus();
}

absl::Status ReadCluster(const Registry& registry, const Section& root, JobFile& file) {
  LS_TRY_ASSIGN(Section cluster, root.Require("cluster"));
  LS_TRY_ASSIGN(
      const Attrs attrs,
      cluster.Read({.params = {{"communicator", kString, "auto"},
                               Choice("algorithm", {"auto", "hierarchical", "ring", "one_device"}),
                               {"threads", kInt, "auto", {1, 1024}, {"auto"}},
                               {"min_ranks", kInt, 1, kSize},
                               {"max_restarts", kInt, 3, kSizeOrZero},
                               {"heartbeat_timeout", kSeconds, 10.0, {0.5, 86400}},
                               {"join_timeout", kSeconds, 600.0, {0.5, 1e7}}}}));
  LS_TRY(At(cluster.OriginOf("communicator"),
            ChooseCommunicators(registry, attrs.GetString("communicator"), file)));
  if (const auto* threads = std::get_if<int64_t>(&attrs.Get("threads"))) file.threads = *threads;
  file.min_ranks = static_cast<int>(attrs.GetInt("min_ranks"));
  file.algorithm = attrs.GetString("algorithm");
  file.join_timeout = absl::Seconds(attrs.GetFloat("join_timeout"));
  file.max_restarts = static_cast<int>(attrs.GetInt("max_restarts"));
  file.heartbeat_timeout = absl::Seconds(attrs.GetFloat("heartbeat_timeout"));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<JobFile> ReadJobFile(const Registry& registry, YamlNode tree) {
  LS_TRY_ASSIGN(Section root, Section::Of(tree, std::string(kRootTitle)));
  root.AddEmptyIfAbsent("schedule");
  root.AddEmptyIfAbsent("checkpoint");
  root.AddEmptyIfAbsent("checks");
  root.AddEmptyIfAbsent("cluster");
  LS_TRY_ASSIGN(const Attrs attrs,
                root.Read({.params = {{"seed", kInt, 0, kNonNegative}, {"device", kString, "auto"}},
                           .nested = {"extends", "data", "model", "loss", "optimizer", "schedule",
                                      "train", "checkpoint", "checks", "cluster", "plugins"}}));
  JobFile file;
  file.job.seed = attrs.GetInt("seed");
  LS_TRY_ASSIGN(file.device, At(root.OriginOf("device"),
                                registry.Resolve<DeviceDef>(attrs.GetString("device"))));
  LS_TRY(ReadData(root, file.job.data));
  LS_TRY(ReadModel(registry, root, file.job));
  LS_TRY(ReadObjective(registry, root, file.job));
  LS_TRY(ReadSchedule(root, file.job.schedule));
  LS_TRY(ReadTrain(root, file.job.train));
  LS_TRY(ReadCheckpoint(root, file.job.checkpoint));
  LS_TRY(ReadChecks(root, file));
  LS_TRY(ReadCluster(registry, root, file));
  file.resolved = std::move(tree);
  return file;
}

absl::StatusOr<JobFile> ReadSetup(const Registry& registry, YamlNode tree) {
  LS_TRY_ASSIGN(Section root, Section::Of(tree, std::string(kRootTitle)));
  root.AddEmptyIfAbsent("cluster");
  LS_TRY_ASSIGN(const Attrs attrs, root.Read({.params = {{"device", kString, "auto"}},
                                              .nested = {"cluster", "plugins"}}));
  JobFile file;
  LS_TRY_ASSIGN(file.device, At(root.OriginOf("device"),
                                registry.Resolve<DeviceDef>(attrs.GetString("device"))));
  LS_TRY(ReadCluster(registry, root, file));
  file.resolved = std::move(tree);
  return file;
}

PlanOptions PlanOptionsOf(const JobFile& file, int ranks, Mode mode) {
  return {.ranks = ranks, .mode = mode, .min_ranks = mode == Mode::kTraining ? file.min_ranks : 1};
}

std::string FormatJobFile(const JobFile& file, int64_t micro_batch_size) {
  YamlNode tree = file.resolved;
  if (!file.job.train.micro_batch_size) {
    tree.Find("train")->Put(WriteValue(Optional("micro_batch_size", kInt), micro_batch_size));
  }
  return FormatYaml(tree);
}

}  // namespace lockstep
