#include "launcher/job_file/keys.h"

#include <algorithm>

#include "core/data/image_settings.h"
#include "launcher/job_file/job_file.h"

namespace lockstep {
namespace {

using enum ParamType;
using Setting = Keys::Setting;

constexpr bool kRequired = true;
constexpr Bounds kImageSide = {.min = 1, .max = 16384};
constexpr Bounds kFraction = {0, 1, /*excludes_min=*/true, /*excludes_max=*/true};

// A choice with no default.
Param Word(std::string name, Strings words) {
  return {.name = std::move(name), .type = kString, .words = std::move(words)};
}

Keys WithOwn(Keys keys, const Params& own) {
  for (const Param& param : own) keys.settings.push_back({param});
  return keys;
}

Setting DeviceSetting() {
  return {{"device", kString, "auto"}, "Where to compute. auto takes the GPUs, if there are any."};
}

Keys::Part Cluster() {
  return {"cluster", "How the ranks talk, and what is done when one is lost."};
}

Keys::Part Plugins() {
  return {"plugins", "Shared objects that add devices, communicators, ops or layers."};
}

Setting MaxSamples() {
  return {Optional("max_samples", kInt, {.min = 1}), "Takes only so many, chosen by the seed."};
}

// These settings have their defaults in DataSource, because data.eval inherits what it leaves out
// from data.train. Each choice lists its words in the order of its enum.
std::vector<Setting> SettingsOfFormat(const std::string& format, bool is_training) {
  const auto training_needs = [&](Param param) {
    param.required = is_training;
    return param;
  };
  const auto path = [](const char* meaning) { return Setting{Required("path", kPath), meaning}; };
  if (format == "idx" || format == "npy") {
    return {{Required("inputs", kPath), "An array whose first axis counts the samples."},
            {Required("targets", kPath), "An array with one entry for each of those."},
            {ImageSetting("channels_last"), "Whether images are stored as [N, H, W, C]."}};
  }
  if (format == "image_folder") {
    return {
        path("A folder that holds a folder of images for each class."),
        {Optional("size", kIntPair, kImageSide), "Images are scaled and cropped to this."},
        {Optional("channels", kInt, {1, 3}), "1 for grey, or 3 for colour."},
        {Optional("classes", kStrings), "The folders' names, in the order of the model's outputs."},
        {ImageSetting("extensions"), "Only files that end in these are read."},
        {ImageSetting("alpha"), "What shows under transparent pixels."},
        {ImageSetting("crop_pct"), "The share of the scaled image that the crop keeps."},
        {ImageSetting("crop_mode"), "squash scales each axis on its own."},
        {ImageSetting("crop_rounding"), "Where a crop starts if the middle is between pixels."},
        {ImageSetting("interpolation"), "The filter that scales the images."}};
  }
  if (format == "chat") {
    return {path("Conversations as JSON Lines or a JSON array, or a pattern for several files."),
            {Optional("sequence_length", kInt, kSize),
             "The most tokens in a row: 2048, or the model's positions if those are fewer."},
            {Optional("pack", kBool), "true puts several conversations in a row."}};
  }
  if (format != "csv") {
    return {path("A file, or a pattern for several."),
            {training_needs(Optional("sequence_length", kInt, kSize)), "Tokens in a sample."}};
  }
  return {path("A table in a text file."),
          {training_needs(Optional("target", kStrings)), "The columns to predict."},
          {Optional("features", kStrings), "The columns to predict from; by default all others."},
          {Optional("exclude", kStrings), "Columns to leave out, in place of listing features."},
          {Optional("id", kString), "A column that names the rows, and is no feature."},
          {Optional("categorical", kStrings), "Columns to take as categories, even if numbers."},
          {Word("missing", {"refuse", "mean"}), "mean fills in a feature's missing numbers."},
          {Word("missing_target", {"refuse", "drop"}), "drop leaves out rows with no target."},
          {Word("totals", {"refuse", "keep", "drop"}), "For last rows that look like totals."},
          {Optional("header", kBool), "false if no line names the columns."},
          {Optional("columns", kStrings), "Their names, if header is false; by default 0, 1, ..."},
          {Optional("separator", kString), "auto, one character, tab, or space for runs of them."},
          {Optional("skip_rows", kInt, kSizeOrZero), "How many lines at the top are not read."},
          {Word("decimal", {"auto", "point", "comma"}), "The decimal mark."},
          {Optional("encoding", kString), "If it is not UTF-8, as in windows-1252."}};
}

}  // namespace

const Param& Keys::ParamOf(std::string_view name) const {
  const auto found =
      std::ranges::find(settings, name, [](const Setting& one) { return one.param.name; });
  CHECK(found != settings.end()) << name;
  return found->param;
}

Keys RootKeys() {
  return {{{{"seed", kInt, 0, kNonNegative}, "Decides every random draw."}, DeviceSetting()},
          {{"extends", "A job file that this one lies over. The path starts at this file."},
           {"data", "The files to learn from, and how they are prepared.", kRequired},
           {"model", "Layers, or a family and its config, or a pretrained folder.", kRequired},
           {"loss", "What training lowers.", kRequired},
           {"optimizer", "How a step changes the weights.", kRequired},
           {"schedule", "How the learning rate changes over the run."},
           {"train", "The batch, and the run's length.", kRequired},
           {"checkpoint", "When to save, and what to keep."},
           {"checks", "What guards the run against wrong numbers."},
           Cluster(),
           Plugins()}};
}

Keys SetupKeys() { return {{DeviceSetting()}, {Cluster(), Plugins()}}; }

Keys DataKeys() {
  return {{{Flag("shuffle", true), "false keeps the files' order."},
           {Flag("drop_last", false), "Leaves out each epoch's short last batch."},
           {Optional("tokenizer", kString), "A folder or a Hub name, if not model.pretrained's."},
           {Optional("tokenize", kBool), "false reads text as bytes, whatever the model."},
           {Optional("refit", kBool),
            "Learns classes, columns and statistics anew, even if the weights come from a run."}},
          {{"train", "The training data.", kRequired},
           {"eval", "Files like those of train, or {split: 0.1} to hold out a part of them."},
           {"normalize", "Inputs become (x - mean) / std. auto measures the two."},
           {"normalize_targets", "The same for a regression's targets."},
           {"augment", "Random changes to training images."}}};
}

Param FormatParam(const std::optional<std::string>& inherited) {
  Param format = Word("format", {"idx", "npy", "csv", "image_folder", "text", "tokens", "chat"});
  format.default_value = inherited;
  format.required = !inherited;
  return format;
}

Keys SourceKeys(const std::string& format, const std::optional<std::string>& inherited) {
  Keys keys = {SettingsOfFormat(format, !inherited)};
  keys.settings.insert(keys.settings.begin(), {FormatParam(inherited), "The kind of files."});
  // `split` is listed only for suggestions. A map that sets it is read with SplitKeys.
  if (inherited) {
    keys.settings.push_back({Optional("split", kFloat, kFraction), "In place of files."});
  }
  keys.settings.push_back(MaxSamples());
  return keys;
}

Keys SplitKeys() {
  return {{{Required("split", kFloat, kFraction), "The fraction of data.train to hold out."},
           MaxSamples()}};
}

Keys NormalizeKeys() {
  return {{{{"mean", kFloats, 0.0}, "Is subtracted. A list has one for each channel or column."},
           {{"std", kFloats, 1.0, {.min = 1e-30}}, "Then divides."}}};
}

Keys AugmentKeys() {
  return {{{Flag("flip", false), "Mirrors half of the images, left to right."},
           {{"crop_padding", kInt, 0, kSizeOrZero}, "Shifts them by up to so many pixels."}}};
}

Param TypeParam() { return Required("type", kString); }

Keys LayerKeys(const Params& own, bool repeats_layers, size_t index) {
  Keys keys = {
      {{TypeParam()},
       {{"name", kString, absl::StrCat(index)}, "Its tensors are <name>.weight and so on."},
       {Optional("inputs", kStrings),
        "Earlier layers, or input for the batch; by default the previous layer."}}};
  if (repeats_layers) keys.parts = {{"layers", "The block's layers.", kRequired}};
  return WithOwn(std::move(keys), own);
}

Keys LossKeys(const Params& own) { return WithOwn({{{TypeParam()}}}, own); }

Keys OptimizerKeys(const Params& own) {
  return WithOwn({{{TypeParam()},
                   {Optional("no_decay", kStrings), "Globs on tensors that get no weight decay."}}},
                 own);
}

Keys ModelKeys() {
  return {{{Optional("type", kString), "A family of models, in place of layers."},
           {Optional("pretrained", kString), "A folder of transformers or timm, or a Hub name."},
           {Optional("read_config", kBool), "false leaves that folder's config.json unread."},
           {Optional("overrides", kStrings), "Lockstep lists here how config changes that model."},
           {Optional("weights", kPath), "A safetensors file to start from."},
           {Optional("adapter", kString), "A PEFT folder or a Hub name, to start from."},
           {Optional("freeze", kStrings), "Globs on tensors that are not trained."}},
          {{"lora", "Trains low-rank adapters, and freezes all else."},
           {"config", "The family's settings."},
           {"layers", "In order. The last one's output goes to the loss."}}};
}

Keys LoraKeys() {
  const LoraSpec defaults;
  return {
      {{{"r", kInt, defaults.r, {1, 1 << 16}}, "The rank of each adapter."},
       {{"lora_alpha", kFloat, defaults.lora_alpha, {0, 1e9, /*excludes_min=*/true}},
        "An adapter's output is scaled by lora_alpha / r."},
       {{"lora_dropout", kFloat, defaults.lora_dropout, {.min = 0, .max = 1, .excludes_max = true}},
        "Dropout on each adapter's input."},
       {Flag("use_rslora", defaults.use_rslora), "Scales by lora_alpha over the root of r."},
       {Optional("target_modules", kStrings),
        "all-linear, or names such as q_proj. The default is PEFT's for the family."},
       {Word("bias", {"none"}), "No bias is trained."},
       {Word("task_type", {"CAUSAL_LM"}), "It changes nothing."}}};
}

Keys ConfigKeys(const Params& own, std::string_view part) {
  Keys keys;
  for (Param param : own) {
    const size_t dot = param.name.find('.');
    const std::string owner = dot == std::string::npos ? "" : param.name.substr(0, dot);
    if (owner == part) {
      param.name.erase(0, dot + 1);
      keys.settings.push_back({std::move(param)});
    } else if (part.empty() && std::ranges::count(keys.parts, owner, &Keys::Part::name) == 0) {
      keys.parts.push_back({owner, "As in transformers."});
    }
  }
  return keys;
}

// The words are in the order of Schedule::Decay.
Param ScheduleTypeParam() { return Choice("type", {"constant", "linear", "cosine", "step"}); }

Keys ScheduleKeys(const std::string& type) {
  Keys keys = {{{ScheduleTypeParam()},
                {{"warmup_steps", kInt, 0, kSizeOrZero}, "The rate rises from 0 over these."}}};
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
  return {{{Required("batch_size", kInt, kSize), "The global batch, for all ranks together."},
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
           {Optional("micro_batch_size", kInt, kSize),
            "The most samples that a rank takes at once. Lower it to save memory. Batch norm then "
            "takes each micro-batch alone."},
           {Optional("auto_micro_batch_size", kInt, kSize),
            "A run records a rank's first share here."}}};
}

Keys CheckpointKeys() {
  return {{{Optional("every_steps", kInt, kSize), "Saves after every so many steps."},
           {Optional("every", kSeconds, {0.01, 1e7}),
            "Saves when this long has passed: 10m, unless every_steps is set."},
           {{"keep", kInt, CheckpointSpec().keep, kSize}, "How many of the newest to keep."}},
          {{"best", "Keeps the weights of the best evaluation as best.safetensors."}}};
}

// The mode is left out of job.yaml unless it was given, so that it follows a --set of the metric.
Keys BestKeys() {
  return {{{Choice("metric", {"loss", "accuracy", "mae", "rmse"}), "What is compared."},
           {Word("mode", {"min", "max"}), "Which is better: max for accuracy, else min."}}};
}

Keys ChecksKeys() {
  const ChecksSpec defaults;
  return {{{Flag("links", defaults.links), "Tries every link before a group's first step."},
           {Flag("reduction", defaults.reduction), "Checks every sum over the ranks."},
           {{"replicas_every_steps", kInt, defaults.replicas_every_steps, kSizeOrZero},
            "How often the ranks' states are compared. 0: only before saves."},
           {{"audit_every_steps", kInt, defaults.audit_every_steps, kSizeOrZero},
            "How often, and before each save, the ranks check each other's computing. 0: never."},
           {Choice("on_nonfinite", {"stop", "skip"}),
            "What to do about a step whose loss or gradient is not finite."},
           {{"stall_timeout", kSeconds, absl::ToDoubleSeconds(JobFile().stall_timeout), {0.5, 1e7}},
            "How long nothing may move before a warning."}}};
}

Keys ClusterKeys() {
  return {
      {{{"communicator", kString, "auto"}, "auto takes the best that passes the link check."},
       {Choice("algorithm", {"auto", "hierarchical", "ring", "one_device"}),
        "How host and tcp sum."},
       {{"threads", kInt, "auto", {1, 1024}, {"auto"}}, "For each rank."},
       {{"min_ranks", kInt, 1, kSize}, "With fewer, the job saves and stops."},
       {Flag("bind_cores", true), "Keeps each CPU rank on cores of its own, if there are enough."},
       {{"max_restarts", kInt, 3, kSizeOrZero}, "How many lost ranks a launch replaces."},
       {{"heartbeat_timeout", kSeconds, 10.0, {0.5, 86400}},
        "How long a rank or a machine may be silent before it counts as lost."},
       {{"join_timeout", kSeconds, 600.0, {0.5, 1e7}},
        "How long a machine waits for the others."}}};
}

}  // namespace lockstep
