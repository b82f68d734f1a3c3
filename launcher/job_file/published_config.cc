#include "launcher/job_file/published_config.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/base/file.h"
#include "core/data/image_settings.h"
#include "core/model/model_spec.h"
#include "launcher/job_file/changes.h"
#include "launcher/job_file/decoder_config.h"
#include "launcher/job_file/published_vision.h"
#include "launcher/job_file/values.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Kind = YamlNode::Kind;

constexpr size_t kMaxConfigBytes = 16 << 20;
constexpr int kMaxConfigDepth = 8;  // Deeper values are dropped, as no setting nests that deep.

std::string ConfigIn(const std::string& folder) { return fs::path(folder) / "config.json"; }

YamlNode ToYaml(const Json& value, const std::string& key, const std::string& origin) {
  YamlNode node = {.key = key, .origin = origin};
  if (value.is_structured()) {
    node.kind = value.is_object() ? Kind::kMap : Kind::kList;
    for (const auto& [name, child] : value.items()) {
      node.children.push_back(ToYaml(child, value.is_object() ? name : "", origin));
    }
  } else if (!value.is_null()) {
    node.kind = Kind::kScalar;
    node.text = value.is_string() ? value.get<std::string>() : value.dump();
  }
  return node;
}

Json ToJson(const Attr& attr) {
  return std::visit([](const auto& held) { return Json(held); }, attr);
}

absl::StatusOr<Json> ParseConfig(const std::string& folder, const std::string& origin) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) {
    return Invalid(origin, ": ", folder,
                   " is not a folder; mend the path, write a name on the Hub ",
                   "as OWNER/MODEL, or name a single file as 'weights'");
  }
  const std::string path = ConfigIn(folder);
  if (!fs::is_regular_file(path, ignored)) {
    return Invalid(origin, ": ", folder, " has no config.json; download it, or give the model's ",
                   "'type', 'config' and 'weights' instead");
  }
  return ReadJsonObject(path);
}

bool IsOff(const YamlNode& node) {
  return node.is(Kind::kScalar) ? node.text == "false" : node.children.empty();
}

bool Knows(const FamilyDef& family, const std::string& key) {
  return family.fixed.contains(key) || std::ranges::any_of(family.params, [&](const Param& param) {
           return param.name == key || param.name.starts_with(key + ".");
         });
}

bool Ignores(const FamilyDef& family, const std::string& key) {
  return !Knows(family, key) && (key == "model_type" || Matches({family.ignored}, key));
}

absl::Status CheckFixedOption(const FamilyDef& family, const YamlNode& entry) {
  const auto fixed = family.fixed.find(entry.key);
  if (fixed == family.fixed.end() || entry.is(Kind::kNull) ||
      absl::AsciiStrToLower(entry.text) == fixed->second) {
    return absl::OkStatus();
  }
  return Invalid(entry.origin, ": '", entry.key, "' is implemented only as ", fixed->second,
                 entry.text.empty() ? "" : ", not as ", entry.text, "; choose another model");
}

}  // namespace

absl::StatusOr<Json> ReadJsonObject(const std::string& path) {
  LS_TRY_ASSIGN(const std::string text, ReadFile(path, kMaxConfigBytes));
  try {
    const auto shallow = [](int depth, Json::parse_event_t, const Json&) {
      return depth <= kMaxConfigDepth;
    };
    Json config = Json::parse(text, shallow);
    if (config.is_object()) return config;
    return Invalid(path, ": this is not a model's config, which is a JSON object");
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    return Invalid(path, ": ", what.substr(what.find(' ') + 1), "; fix it, or download it again");
  }
}

absl::StatusOr<PublishedConfig> ReadPublishedConfig(const Registry& registry,
                                                    const std::string& folder,
                                                    const std::string& origin) {
  LS_TRY_ASSIGN(Json config, ParseConfig(folder, origin));
  const std::string path = ConfigIn(folder);
  const bool is_timm = config.contains("architecture") && config["architecture"].is_string();
  if (is_timm) LS_TRY(TranslateTimm(folder, config));
  TakeTextConfig(config);
  if (!config["model_type"].is_string()) {
    return Invalid(path,
                   ": it has no 'model_type'; choose a folder that transformers or timm wrote");
  }
  PublishedConfig published = {config["model_type"], ToYaml(config, "", path)};
  const auto family = registry.Find<FamilyDef>(published.type);
  if (!family.ok()) {
    return Invalid(path, ": the model_type '", published.type,
                   "' is not implemented; choose one of ",
                   absl::StrJoin(registry.Names<FamilyDef>(), ", "),
                   ", or set model.type to imported to train it as a classifier");
  }
  if (!is_timm && (*family)->architecture.empty()) {
    return Invalid(path, ": transformers' ", published.type,
                   " has other tensor names than torchvision's; choose one of timm's");
  }
  UnifyRopeSettings(published.settings);
  for (const auto& [name, value] : (*family)->published_defaults.entries()) {
    if (published.settings.Find(name) == nullptr)
      published.settings.Put(ToYaml(ToJson(value), name, path));
  }
  // An unknown option is harmless if it is false or empty.
  std::erase_if(published.settings.children, [&](const YamlNode& entry) {
    return entry.is(Kind::kNull) || (!Knows(**family, entry.key) && IsOff(entry));
  });
  return published;
}

bool LacksFamily(const Registry& registry, const std::string& folder, bool has_config) {
  Json config = ParseConfig(folder, "").value_or(Json::object());
  if (config["architecture"].is_string()) return !IsPlainTimmResNet(config, has_config);
  if (absl::StrContains(config["architectures"].dump(), "ForCausalLM")) return false;
  TakeTextConfig(config);
  if (!config["model_type"].is_string()) return false;
  const auto family = registry.Find<FamilyDef>(config["model_type"].get<std::string>());
  return !family.ok() || (*family)->architecture.empty();
}

absl::Status CheckAllAreImplemented(const FamilyDef& family, const YamlNode& settings,
                                    const std::string& folder) {
  for (const YamlNode& entry : settings.children) LS_TRY(CheckFixedOption(family, entry));
  for (const YamlNode& entry : settings.children) {
    if (entry.origin != ConfigIn(folder) || Knows(family, entry.key) || Ignores(family, entry.key))
      continue;
    return Invalid(entry.origin, ": the option '", entry.key,
                   "' is not implemented; if the model's ",
                   "output does not depend on it, set model.config.", entry.key, " to null");
  }
  return absl::OkStatus();
}

absl::Status DropIdleSettings(const FamilyDef& family, YamlNode& settings) {
  for (const YamlNode& entry : settings.children) LS_TRY(CheckFixedOption(family, entry));
  std::erase_if(settings.children, [&](const YamlNode& entry) {
    return family.fixed.contains(entry.key) || Ignores(family, entry.key);
  });
  return absl::OkStatus();
}

// Transformers has defaults of its own for token ids and a few other settings, which a null turns
// off.
Json MakePublishedConfig(const ModelSpec& spec, const FamilyDef& family) {
  Json config = {{"architectures", Json::array({family.architecture})},
                 {"model_type", spec.family},
                 {"torch_dtype", "float32"}};
  for (const Param& param : family.params) {
    const bool is_id = param.name.ends_with("_token_id");
    if (!spec.config.Has(param.name)) {
      if (is_id || family.published_defaults.Has(param.name)) config[param.name] = nullptr;
      continue;
    }
    const Json value = ToJson(spec.config.Get(param.name));
    config[Json::json_pointer("/" + absl::StrReplaceAll(param.name, {{".", "/"}}))] =
        is_id && value.size() == 1 ? value.front() : value;
  }
  return config;
}

Strings FindOverrides(const FamilyDef& family, const YamlNode& published, const Attrs& config) {
  // These matter only while training or to weights that are drawn, or they are defaults for the
  // data, which the record keeps.
  const Patterns left_out = {{"*_pdrop", "*dropout", "initializer_range", "zero_init_residual",
                              std::string(FamilyDef::kClasses), "label_names",
                              absl::StrCat(kImagePrefix, "*")}};
  YamlNode before = {.kind = Kind::kMap};
  YamlNode after = before;
  for (const Param& param : family.params) {
    if (Matches(left_out, param.name)) continue;
    // Values are written anew, so that 10000 and 1e4 compare as equal.
    const YamlNode* entry = &published;
    for (const std::string_view key : absl::StrSplit(param.name, '.'))
      entry = entry != nullptr ? entry->Find(key) : nullptr;
    if (entry != nullptr) {
      const absl::StatusOr<Attr> value = ReadValue(param, *entry);
      YamlNode written = value.ok() ? WriteValue(param, *value) : *entry;
      written.key = param.name;
      before.Put(std::move(written));
    } else if (param.default_value) {
      before.Put(WriteValue(param, *CheckParam(param, *param.default_value)));
    }
    if (config.Has(param.name)) after.Put(WriteValue(param, config.Get(param.name)));
  }
  for (const YamlNode& entry : published.children) {
    const bool is_unknown = !Knows(family, entry.key) && !Ignores(family, entry.key);
    if (is_unknown || !CheckFixedOption(family, entry).ok()) before.Put(entry);
  }
  Strings overrides;
  for (const Change& change : FindChanges(before, after)) overrides.push_back(change.Describe());
  return overrides;
}

}  // namespace lockstep
