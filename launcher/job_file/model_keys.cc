// The keys of `model`.

#include <algorithm>

#include "core/model/model_spec.h"
#include "launcher/job_file/key_helpers.h"

namespace lockstep {

Keys LayerKeys(const Params& own, bool repeats_layers, size_t index) {
  Keys keys = {
      {{TypeParam()},
       {{"name", kString, absl::StrCat(index)}, "Its tensors are <name>.weight and so on."},
       {Optional("inputs", kStrings),
        "Earlier layers, or input for the batch; by default the previous layer."}}};
  if (repeats_layers) keys.parts = {{"layers", "The block's layers.", kRequired}};
  return WithOwn(std::move(keys), own);
}

Keys ModelKeys() {
  return {{{Optional("type", kString), "A family of models, or imported, in place of layers."},
           {Optional("graph", kPath), "A folder that lockstep.from_torch wrote."},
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

}  // namespace lockstep
