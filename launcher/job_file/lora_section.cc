#include "launcher/job_file/lora_section.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_join.h"
#include "core/base/file.h"
#include "core/model/model_family.h"
#include "core/state/adapters.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/peft_config.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTargetsKey = "target_modules";

bool GivesSetting(const YamlNode& lora, std::string_view key) {
  return lora.Find(key) != nullptr && !lora.Find(key)->is(YamlNode::Kind::kNull);
}

// Fills in what `lora` leaves out. Dropout acts only while training, so the job may have its own.
// Other spellings can name the same targets, so StoredAdapters compares those module by module.
absl::Status AdoptPeftSettings(const fs::path& folder, const FamilyDef* family, YamlNode& lora) {
  LS_TRY_ASSIGN(const PeftConfig config, PeftConfig::Read(folder));
  const Keys keys = LoraKeys();
  Strings differences;
  std::string origin;
  for (const auto& [key, value] : config.settings().entries()) {
    const Param& param = keys.ParamOf(key);
    const YamlNode published = WriteValue(param, value);
    if (!GivesSetting(lora, key)) {
      lora.Put(published).origin = folder / peft_file::kConfig;
      continue;
    }
    const YamlNode& given = *lora.Find(key);
    LS_TRY_ASSIGN(const Attr own, ReadValue(param, given));
    if (own == value || key == "lora_dropout") continue;
    differences.push_back(
        absl::StrCat(key, " is ", given.text, " here but ", published.text, " there"));
    origin = given.origin;
  }
  if (!differences.empty()) {
    return Invalid(origin, ": model.lora differs from the adapter in ", folder.string(), ": ",
                   absl::StrJoin(differences, ", and "),
                   "; remove what differs from model.lora or, to resume a run that began before "
                   "that folder changed, set model.adapter to null");
  }
  const bool has_targets = GivesSetting(lora, kTargetsKey);
  if (has_targets && !HoldsAdapters(folder / peft_file::kWeights)) return absl::OkStatus();
  LS_TRY_ASSIGN(const Strings targets, config.FindTargets(family));
  if (!has_targets)
    lora.Put(WriteValue(keys.ParamOf(kTargetsKey), targets)).origin = folder / peft_file::kConfig;
  return absl::OkStatus();
}

Strings DefaultTargets(const FamilyDef* family) {
  if (family != nullptr && !family->lora_targets.empty()) return family->lora_targets;
  return {std::string(LoraSpec::kAllLinear)};
}

}  // namespace

absl::Status CheckAdapterIsNotTheModel(const Section& model) {
  const fs::path pretrained = ReadFolder(model, "pretrained").value_or("");
  const bool is_misplaced = !pretrained.empty() && Exists(pretrained / peft_file::kConfig) &&
                            !Exists(pretrained / "config.json");
  const bool is_alone = model.Get("adapter") != nullptr && model.Get("pretrained") == nullptr &&
                        model.Get("type") == nullptr && model.Get("layers") == nullptr;
  if (!is_misplaced && !is_alone) return absl::OkStatus();
  const fs::path folder =
      is_alone ? ReadFolder(model, "adapter").value_or("") : pretrained.string();
  const std::string base = PeftConfig::BaseModelOf(folder);
  return Invalid(model.OriginOf(is_alone ? "adapter" : "pretrained"), ": ", DescribeFolder(folder),
                 " holds only an adapter; ", is_alone ? "" : "name it as 'adapter', and ",
                 "set 'pretrained' to the model that it was trained on", base.empty() ? "" : ", ",
                 base);
}

absl::Status ReadLora(const Registry& registry, YamlNode& model, ModelSpec& spec) {
  using Kind = YamlNode::Kind;
  const Section section = *Section::Of(model, "model");
  const YamlNode* type = section.Get("type");
  const FamilyDef* family =
      registry.Find<FamilyDef>(type != nullptr ? type->text : "").value_or(nullptr);
  const bool has_lora = section.Get("lora") != nullptr;
  if (has_lora && !section.Get("lora")->is(Kind::kMap))
    return Invalid(section.OriginOf("lora"),
                   ": write model.lora as in {r: 16}, or as {} for the defaults");
  if (section.Get("adapter") != nullptr) {
    LS_TRY_ASSIGN(spec.adapter, ReadFolder(section, "adapter"));
    const std::string origin = section.OriginOf("adapter");
    if (!has_lora) model.Put({.kind = Kind::kMap, .key = "lora", .origin = origin});
    // A job that has `lora` is valid without the folder. Opening the weights gives the error.
    if (!has_lora || Exists(fs::path(spec.adapter) / peft_file::kConfig) ||
        Exists(fs::path(spec.adapter) / peft_file::kWeights)) {
      LS_TRY(AdoptPeftSettings(spec.adapter, family, *model.Find("lora")));
    }
  } else if (!has_lora) {
    return absl::OkStatus();
  }

  YamlNode& node = *model.Find("lora");
  const Keys keys = LoraKeys();
  const Param& param = keys.ParamOf(kTargetsKey);
  LS_TRY_ASSIGN(Section lora, section.Require("lora"));
  LS_TRY_ASSIGN(const Attrs attrs, lora.Read(keys));
  Strings targets = attrs.Has(kTargetsKey) ? attrs.GetStrings(kTargetsKey) : DefaultTargets(family);
  const std::string origin = lora.OriginOf(kTargetsKey);
  if (targets.empty())
    return Invalid(origin, ": '", kTargetsKey, "' is empty; set it to all-linear, or list names");
  std::ranges::sort(targets);  // Another order is no other model.
  node.Put(WriteValue(param, targets)).origin = origin;
  spec.lora = {
      attrs.GetInt("r"),           attrs.GetFloat("lora_alpha"), attrs.GetFloat("lora_dropout"),
      attrs.GetBool("use_rslora"), std::move(targets),           origin};
  return absl::OkStatus();
}

}  // namespace lockstep
