#include "launcher/job_file/peft_config.h"

#include <algorithm>
#include <cmath>
#include <regex>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/file.h"
#include "core/state/adapters.h"
#include "core/state/weights_file.h"
#include "launcher/job_file/keys.h"
#include "launcher/job_file/published_config.h"
#include "launcher/job_file/values.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::array kPeftSettings = {"r", "lora_alpha", "lora_dropout", "use_rslora"};

// Whether an option leaves the adapter a plain LoRA, or is dealt with elsewhere in this file.
bool IsPlainLora(const std::string& key, const Json& value) {
  // PEFT corrects fan_in_fan_out by each layer's type. The settings of an initialization count only
  // if init_lora_weights chooses it, and tying adds tensors that are refused by their names.
  const Patterns harmless = {
      {"auto_mapping", "base_model_name_or_path", "corda_config", "ensure_weight_tying",
       "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern",
       "layers_to_transform", "loftq_config", "megatron_core", "peft_type", "peft_version",
       "qalora_group_size", "revision", "runtime_config", "target_modules", "task_type"}};
  if (Matches(harmless, key) || std::ranges::count(kPeftSettings, key) > 0) return true;
  if (key == "bias") return value == "none";
  // The other initializations also change the base weights, or what is trained.
  if (key == "init_lora_weights") {
    return value.is_boolean() || value == "gaussian" || value == "eva" || value == "orthogonal" ||
           value == "nora";
  }
  // An empty map turns a variant on with its defaults.
  const bool is_empty =
      value.is_array() ? value.empty() : value == Json::object() && key.ends_with("_pattern");
  return value.is_null() || value == false || is_empty;
}

// PEFT's rule for which modules get an adapter. Its methods throw if the config is malformed.
class ModuleRule {
 public:
  explicit ModuleRule(const Json& config)
      : targets_(config.value("target_modules", Json())),
        excluded_(config.value("exclude_modules", Json())),
        layers_(config.value("layers_to_transform", Json())),
        layer_lists_(config.value("layers_pattern", Json())) {}

  // Whether nothing but a list of names decides.
  bool is_plain() const { return targets_.is_array() && excluded_.empty() && layers_.empty(); }
  Strings names() const { return targets_.get<Strings>(); }

  bool Takes(const std::string& module) const {
    if (!excluded_.empty() && Names(excluded_, module)) return false;
    if (targets_.is_null()) return true;  // They are the family's.
    if (targets_.is_string()) {
      return absl::EqualsIgnoreCase(targets_.get<std::string>(), LoraSpec::kAllLinear) ||
             Names(targets_, module);
    }
    if (std::ranges::count(names(), module) > 0) return true;
    return Names(targets_, module) && (layers_.empty() || IsInChosenLayer(module));
  }

 private:
  // A string is a regular expression for the whole name, and a list holds ends of names.
  static bool Names(const Json& choice, const std::string& module) {
    if (choice.is_string()) return std::regex_match(module, std::regex(choice.get<std::string>()));
    return LoraSpec{.target_modules = choice.get<Strings>()}.Targets(module);
  }

  bool IsInChosenLayer(const std::string& module) const {
    const bool is_any =
        layer_lists_.is_string() ? layer_lists_.get<std::string>().empty() : layer_lists_.empty();
    for (const Json& list : is_any ? Json("[^.]*") : layer_lists_) {
      const std::regex numbered(
          absl::StrCat(R"((?:^|\.))", list.get<std::string>(), R"(\.(\d{1,9})\.)"));
      if (std::smatch match; std::regex_search(module, match, numbered)) {
        return std::count(layers_.begin(), layers_.end(),
                          Json(std::stoi(match[match.size() - 1]))) > 0;
      }
    }
    return false;
  }

  Json targets_;
  Json excluded_;
  Json layers_;
  Json layer_lists_;
};

// Gives the names that the family has for PEFT's modules, without those that it leaves out.
Strings OwnNamesOf(const std::set<std::string>& modules, const FamilyDef* family) {
  Strings own;
  for (const std::string& module : modules) {
    const std::string published = absl::StrCat(module, LoraSpec::kA);
    const std::optional<std::string> name =
        family != nullptr && family->tensor_name ? family->tensor_name(published) : published;
    if (name) own.emplace_back(absl::StripSuffix(*name, LoraSpec::kA));
  }
  return own;
}

absl::StatusOr<Strings> ChooseTargets(const ModuleRule& rule, const std::set<std::string>& modules,
                                      const FamilyDef* family) {
  for (const std::string& module : modules) {
    // Matching a regular expression takes stack for each character.
    constexpr size_t kMaxNameBytes = 512;
    if (module.size() <= kMaxNameBytes && rule.Takes(module)) continue;
    return Invalid("it leaves out ", module.substr(0, kMaxNameBytes), ", for which ",
                   peft_file::kWeights, " has an adapter; save the two files again together");
  }
  Strings own = OwnNamesOf(modules, family);
  LoraSpec listed = {.target_modules = rule.is_plain() ? rule.names() : Strings()};
  // PEFT passes over a name that the model lacks.
  std::erase_if(listed.target_modules, [&](const std::string& name) {
    const LoraSpec one = {.target_modules = {name}};
    return std::ranges::none_of(own,
                                [&](const std::string& module) { return one.Targets(module); });
  });
  const auto is_listed = [&](const std::string& module) { return listed.Targets(module); };
  return std::ranges::all_of(own, is_listed) ? listed.target_modules : own;
}

}  // namespace

absl::StatusOr<PeftConfig> PeftConfig::Read(const fs::path& folder) {
  const std::string path = folder / peft_file::kConfig;
  if (!Exists(path)) {
    return Invalid(
        "model.adapter: ", folder.string(),
        Exists(folder) ? absl::StrCat(" has no ", peft_file::kConfig) : " is not a folder",
        "; name the folder that PEFT's save_pretrained wrote, or a run's adapter folder");
  }
  LS_TRY_ASSIGN(const Json config, ReadJsonObject(path));
  if (const Json type = config.value("peft_type", Json()); type != "LORA")
    return Invalid(path, ": its peft_type is ", type.dump(), ", and only LORA is implemented");
  for (const auto& [key, value] : config.items()) {
    if (IsPlainLora(key, value)) continue;
    return Invalid(path, ": '", key, "' as ",
                   value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 80),
                   " is not implemented; merge the adapter with PEFT's merge_and_unload, and name "
                   "the result as model.pretrained");
  }
  PeftConfig read;
  read.folder_ = folder;
  read.config_ = std::make_shared<Json>(config);
  const Keys keys = LoraKeys();
  for (const char* key : kPeftSettings) {
    const Param& param = keys.ParamOf(key);
    const Json given = config.value(key, Json());
    LS_TRY_ASSIGN(Attr value, given.is_null() ? CheckParam(param, *param.default_value)
                                              : ReadValue(param, {YamlNode::Kind::kScalar, key,
                                                                  path, given.dump()}));
    read.settings_.Set(key, std::move(value));
  }
  return read;
}

std::string PeftConfig::BaseModelOf(const fs::path& folder) {
  const Json base = ReadJsonObject(folder / peft_file::kConfig)
                        .value_or(Json::object())
                        .value("base_model_name_or_path", Json());
  return base.is_string() ? base.get<std::string>() : "";
}

absl::StatusOr<Strings> PeftConfig::FindTargets(const FamilyDef* family) const {
  const std::string weights = folder_ / peft_file::kWeights;
  if (!Exists(weights)) return ExplainMissingPeftWeights(folder_);
  LS_TRY_ASSIGN(const auto mapping, MapForReading(weights));
  LS_TRY_ASSIGN(const WeightsFile file, At(weights, WeightsFile::Open(InputFile(mapping))));
  const std::set<std::string> modules = ModulesWithAdapters(FromPeftNames(file.tensors));
  if (modules.empty()) {
    return Invalid(weights, " has no tensor whose name ends in ", LoraSpec::kA,
                   "; write it with PEFT's save_pretrained, for an adapter of linear layers");
  }
  const std::string path = folder_ / peft_file::kConfig;
  try {
    return At(path, ChooseTargets(ModuleRule(*config_), modules, family));
  } catch (const std::regex_error&) {
    return Invalid(path,
                   ": its regular expression cannot be read; list the modules' names instead");
  } catch (const Json::exception&) {
    return Invalid(path, ": target_modules, exclude_modules and layers_pattern must each be a ",
                   "string or a list of strings");
  }
}

Json DescribeForPeft(const LoraSpec& lora, const Model& model, bool is_language_model) {
  std::set<std::string> ends;
  for (const std::string& module : model.adapted) ends.insert(module.substr(module.rfind('.') + 1));
  const LoraSpec short_form = {.target_modules = {ends.begin(), ends.end()}};
  const auto is_target = [&](const std::string& module) { return short_form.Targets(module); };
  // A list of layers may have others of the same names, such as "0", that are not linear.
  const bool are_ends_enough =
      is_language_model &&
      std::ranges::count_if(model.linear_modules, is_target) == std::ssize(model.adapted);
  const bool is_whole = lora.lora_alpha == std::trunc(lora.lora_alpha);
  return {{"peft_type", "LORA"},
          {"task_type", is_language_model ? Json("CAUSAL_LM") : Json()},
          {"r", lora.r},
          {"lora_alpha", is_whole ? Json(std::llround(lora.lora_alpha)) : Json(lora.lora_alpha)},
          {"lora_dropout", lora.lora_dropout},
          {"use_rslora", lora.use_rslora},
          {"target_modules", are_ends_enough ? short_form.target_modules : model.adapted},
          {"fan_in_fan_out", IsFanInFanOut(model, model.adapted.front())},
          {"bias", "none"},
          {"inference_mode", true}};
}

}  // namespace lockstep
