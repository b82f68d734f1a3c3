#include "launcher/job_file/job_file.h"

#include <algorithm>

#include "core/collective/ladder.h"
#include "core/model/layer.h"
#include "core/model/optimizer.h"
#include "core/train/evaluation.h"
#include "launcher/job_file/component.h"
#include "launcher/job_file/data_section.h"
#include "launcher/job_file/model_section.h"
#include "launcher/job_file/schema.h"
#include "launcher/job_file/section.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

std::optional<double> OptionalFloat(const Attrs& attrs, std::string_view name) {
  return attrs.Has(name) ? std::optional(attrs.GetFloat(name)) : std::nullopt;
}

absl::Status ReadLoss(const Registry& registry, const Section& root, Job& job) {
  LS_TRY_ASSIGN(Section loss, root.Require("loss"));
  LS_TRY_ASSIGN(const LossDef* def, FindType<LossDef>(registry, loss));
  LS_TRY_ASSIGN(const Attrs attrs, loss.Read(LossKeys(def->params)));
  job.loss = ComponentOf(loss, def->params, attrs);
  return absl::OkStatus();
}

absl::Status ReadGroups(const Section& optimizer, std::vector<ParameterGroup>& groups) {
  YamlNode* list = optimizer.Get("groups");
  if (list == nullptr) return absl::OkStatus();
  const auto is_map = [](const YamlNode& node) { return node.is(YamlNode::Kind::kMap); };
  if (!list->is(YamlNode::Kind::kList) || !std::ranges::all_of(list->children, is_map)) {
    return Invalid(list->origin,
                   R"(: write optimizer.groups as a list, as in [{match: ["stem.*"], lr: 1e-5}])");
  }
  for (YamlNode& node : list->children) {
    LS_TRY_ASSIGN(Section group,
                  Section::Of(node, absl::StrCat("optimizer.groups.", groups.size())));
    LS_TRY_ASSIGN(const Attrs attrs, group.Read(GroupKeys()));
    groups.push_back({{attrs.GetStrings("match"), group.OriginOf("match")},
                      OptionalFloat(attrs, "lr"),
                      OptionalFloat(attrs, "weight_decay")});
  }
  return absl::OkStatus();
}

absl::Status ReadOptimizer(const Registry& registry, const Section& root, Job& job) {
  LS_TRY_ASSIGN(Section optimizer, root.Require("optimizer"));
  LS_TRY_ASSIGN(const OptimizerDef* def, FindType<OptimizerDef>(registry, optimizer));
  LS_TRY_ASSIGN(const Attrs attrs, optimizer.Read(OptimizerKeys(def->params)));
  job.optimizer = ComponentOf(optimizer, def->params, attrs);
  job.no_decay = {OptionalStrings(attrs, "no_decay"), optimizer.OriginOf("no_decay")};
  return ReadGroups(optimizer, job.parameter_groups);
}

absl::Status ReadSchedule(const Section& root, Schedule& schedule) {
  LS_TRY_ASSIGN(Section section, root.Require("schedule"));
  LS_TRY_ASSIGN(const std::string type, section.Peek(ScheduleTypeParam()));
  const Keys keys = ScheduleKeys(type);
  LS_TRY_ASSIGN(const Attrs attrs, section.Read(keys));
  TakeWord(keys, attrs, "type", schedule.decay);
  schedule.warmup_steps = attrs.GetInt("warmup_steps");
  schedule.warmup_ratio = OptionalFloat(attrs, "warmup_ratio");
  schedule.total_steps = OptionalInt(attrs, "total_steps");
  schedule.step_size = OptionalInt(attrs, "step_size").value_or(1);
  if (attrs.Has("min_lr")) schedule.min_lr = attrs.GetFloat("min_lr");
  if (attrs.Has("gamma")) schedule.gamma = attrs.GetFloat("gamma");
  schedule.origin = section.origin();
  return absl::OkStatus();
}

absl::StatusOr<EarlyStopping> ReadEarlyStopping(const Section& train) {
  if (!train.Get("early_stopping")->is(YamlNode::Kind::kMap)) {
    return Invalid(train.OriginOf("early_stopping"),
                   ": write train.early_stopping as {metric: loss, patience: 3}");
  }
  LS_TRY_ASSIGN(Section section, train.Require("early_stopping"));
  LS_TRY_ASSIGN(const Attrs attrs, section.Read(EarlyStoppingKeys()));
  EarlyStopping rule = {.metric = attrs.GetString("metric"),
                        .patience = attrs.GetInt("patience"),
                        .min_delta = attrs.GetFloat("min_delta"),
                        .origin = section.origin()};
  if (attrs.Has("mode")) rule.maximize = attrs.GetString("mode") == "max";
  return rule;
}

absl::Status ReadTrain(const Section& root, TrainSpec& spec) {
  LS_TRY_ASSIGN(Section train, root.Require("train"));
  const Keys keys = TrainKeys();
  LS_TRY_ASSIGN(const Attrs attrs, train.Read(keys));
  if (attrs.Has("epochs") && attrs.Has("steps")) {
    return Invalid(train.OriginOf("steps"), ": train has both 'steps' and 'epochs'; keep one");
  }
  spec = {.batch_size = attrs.GetInt("batch_size"),
          .micro_batch_size = OptionalInt(attrs, "micro_batch_size"),
          .epochs = OptionalInt(attrs, "epochs"),
          .steps = OptionalInt(attrs, "steps"),
          .eval_every_steps = OptionalInt(attrs, "eval_every_steps"),
          .origin = train.origin(),
          .reproducible = attrs.GetBool("reproducible"),
          .auto_micro_batch_size = OptionalInt(attrs, "auto_micro_batch_size")};
  TakeWord(keys, attrs, "precision", spec.precision);
  if (const auto* given = std::get_if<bool>(&attrs.Get("recompute"))) spec.recompute = *given;
  if (const auto* given = std::get_if<bool>(&attrs.Get("shard"))) spec.shard = *given;
  spec.clip_grad_norm = OptionalFloat(attrs, "clip_grad_norm");
  spec.metrics = OptionalStrings(attrs, "metrics");
  if (attrs.Has("ema_decay")) spec.ema = AverageSpec{attrs.GetFloat("ema_decay")};
  if (attrs.Has("ema_warmup")) {
    if (!spec.ema) {
      return Invalid(train.OriginOf("ema_warmup"),
                     ": ema_warmup needs ema_decay; add that, or remove this");
    }
    spec.ema->warms_up = attrs.GetBool("ema_warmup");
  }
  if (train.Get("early_stopping") != nullptr) {
    LS_TRY_ASSIGN(spec.early_stopping, ReadEarlyStopping(train));
  }
  return absl::OkStatus();
}

absl::StatusOr<BestRule> ReadBestRule(const Section& checkpoint) {
  if (!checkpoint.Get("best")->is(YamlNode::Kind::kMap)) {
    return Invalid(checkpoint.OriginOf("best"),
                   ": write checkpoint.best as {metric: accuracy, mode: max}");
  }
  LS_TRY_ASSIGN(Section best, checkpoint.Require("best"));
  LS_TRY_ASSIGN(const Attrs attrs, best.Read(BestKeys()));
  const std::string& metric = attrs.GetString("metric");
  return BestRule{metric,
                  attrs.Has("mode") ? attrs.GetString("mode") == "max" : IsHigherBetter(metric),
                  best.origin()};
}

absl::Status ReadCheckpoint(const Section& root, CheckpointSpec& spec) {
  LS_TRY_ASSIGN(Section checkpoint, root.Require("checkpoint"));
  LS_TRY_ASSIGN(const Attrs attrs, checkpoint.Read(CheckpointKeys()));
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
  LS_TRY_ASSIGN(const Attrs attrs, checks.Read(ChecksKeys()));
  file.job.checks = {attrs.GetBool("links"), attrs.GetBool("reduction"),
                     attrs.GetInt("replicas_every_steps"),
                     attrs.GetString("on_nonfinite") == "skip", attrs.GetInt("audit_every_steps")};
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
  LS_TRY_ASSIGN(const Attrs attrs, cluster.Read(ClusterKeys()));
  LS_TRY(At(cluster.OriginOf("communicator"),
            ChooseCommunicators(registry, attrs.GetString("communicator"), file)));
  if (const auto* threads = std::get_if<int64_t>(&attrs.Get("threads"))) file.threads = *threads;
  file.binds_cores = attrs.GetBool("bind_cores");
  file.min_ranks = static_cast<int>(attrs.GetInt("min_ranks"));
  file.algorithm = attrs.GetString("algorithm");
  file.join_timeout = absl::Seconds(attrs.GetFloat("join_timeout"));
  file.max_restarts = static_cast<int>(attrs.GetInt("max_restarts"));
  file.heartbeat_timeout = absl::Seconds(attrs.GetFloat("heartbeat_timeout"));
  return absl::OkStatus();
}

// Catches a nested key at the top level, as after `--set epochs=5` or a lost indentation.
absl::Status CheckNoKeyIsMisplaced(const Registry& registry, const YamlNode& tree) {
  const Keys known = RootKeys();
  for (const YamlNode& entry : tree.children) {
    const auto is_it = [&](const Keys::Setting& one) { return one.param.name == entry.key; };
    if (std::ranges::any_of(known.settings, is_it) ||
        std::ranges::count(known.parts, entry.key, &Keys::Part::name) > 0) {
      continue;
    }
    if (const Strings keys = KeysNamed(registry, entry.key);
        keys.size() == 1 && keys[0] != entry.key) {
      return Invalid(entry.origin, ": unknown key '", entry.key, "' in ", kRootTitle,
                     "; did you mean '", keys[0], "'?");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<JobFile> ReadJobFile(const Registry& registry, YamlNode tree) {
  LS_TRY_ASSIGN(Section root, Section::Of(tree, std::string(kRootTitle)));
  LS_TRY(CheckNoKeyIsMisplaced(registry, tree));
  root.AddEmptyIfAbsent("schedule");
  root.AddEmptyIfAbsent("checkpoint");
  root.AddEmptyIfAbsent("checks");
  root.AddEmptyIfAbsent("cluster");
  LS_TRY_ASSIGN(const Attrs attrs, root.Read(RootKeys()));
  JobFile file;
  file.job.seed = attrs.GetInt("seed");
  LS_TRY_ASSIGN(file.device, At(root.OriginOf("device"),
                                registry.Resolve<DeviceDef>(attrs.GetString("device"))));
  // The loss is read after the model, but it decides which keys of the data are required.
  if (const absl::StatusOr<Section> loss = root.Require("loss"); loss.ok()) {
    LS_TRY_ASSIGN(const LossDef* def, FindType<LossDef>(registry, *loss));
    file.job.data.needs_targets = def->needs_targets;
  }
  LS_TRY(ReadData(root, file.job.data));
  LS_TRY(ReadModel(registry, root, file.job));
  LS_TRY(ReadLoss(registry, root, file.job));
  SuitChatsToModel(file.job.model.config, file.job.loss.attrs, file.job.data);
  LS_TRY(ReadOptimizer(registry, root, file.job));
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
  LS_TRY_ASSIGN(const Attrs attrs, root.Read(SetupKeys()));
  JobFile file;
  LS_TRY_ASSIGN(file.device, At(root.OriginOf("device"),
                                registry.Resolve<DeviceDef>(attrs.GetString("device"))));
  LS_TRY(ReadCluster(registry, root, file));
  file.resolved = std::move(tree);
  return file;
}

PlanOptions PlanOptionsOf(const JobFile& file, int ranks, Mode mode) {
  return {.ranks = ranks,
          .mode = mode,
          .min_ranks = mode == Mode::kTraining ? file.min_ranks : 1,
          .device_kind = file.device};
}

std::string FormatJobFile(const JobFile& file, int64_t micro_batch_size) {
  YamlNode tree = file.resolved;
  if (!file.job.train.micro_batch_size && !file.job.train.auto_micro_batch_size) {
    tree.Find("train")->Put(
        WriteValue(TrainKeys().ParamOf("auto_micro_batch_size"), micro_batch_size));
  }
  return FormatYaml(tree);
}

}  // namespace lockstep
