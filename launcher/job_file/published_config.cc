#include "launcher/job_file/published_config.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "core/base/file.h"
#include "core/data/image_settings.h"
#include "core/model/model_spec.h"
#include "launcher/job_file/changes.h"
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

absl::StatusOr<Json> ParseConfig(const std::string& folder, const std::string& origin) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) {
    return Invalid(origin, ": ", folder, " is not a folder; download the model into one, as with ",
                   "hf download NAME --local-dir DIR, or name a single file as 'weights'");
  }
  const std::string path = ConfigIn(folder);
  if (!fs::is_regular_file(path, ignored)) {
    return Invalid(origin, ": ", folder, " has no config.json; download it, or give the model's ",
                   "'type', 'config' and 'weights' instead");
  }
  return ReadJsonObject(path);
}

// If `key` holds a map, moves that map's entries up one level.
void Hoist(Json& config, const std::string& key) {
  if (!config.contains(key) || !config[key].is_object()) return;
  const Json inner = config[key];
  config.erase(key);
  config.update(inner);
}

bool IsOff(const YamlNode& node) {
  return node.is(Kind::kScalar) ? node.text == "false" : node.children.empty();
}

bool Knows(const FamilyDef& family, const std::string& key) {
  return std::ranges::count(family.params, key, &Param::name) > 0 || family.fixed.contains(key);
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
  Hoist(config, "rope_parameters");  // Where transformers 5 keeps rope_theta.
  if (!config["model_type"].is_string()) {
    return Invalid(path,
                   ": it has no 'model_type'; choose a folder that transformers or timm wrote");
  }
  PublishedConfig published = {config["model_type"], ToYaml(config, "", path)};
  const auto family = registry.Find<FamilyDef>(published.type);
  if (!family.ok()) {
    return Invalid(path, ": the model_type '", published.type,
                   "' is not implemented; choose one of ",
                   absl::StrJoin(registry.Names<FamilyDef>(), ", "));
  }
  if (!is_timm && (*family)->architecture.empty()) {
    return Invalid(path, ": transformers' ", published.type,
                   " has other tensor names than torchvision's; choose one of timm's");
  }
  // An unknown option is harmless if it is false or empty.
  std::erase_if(published.settings.children, [&](const YamlNode& entry) {
    return entry.is(Kind::kNull) || (!Knows(**family, entry.key) && IsOff(entry));
  });
  return published;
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
    if (const YamlNode* entry = published.Find(param.name)) {
      const absl::StatusOr<Attr> value = ReadValue(param, *entry);
      before.Put(value.ok() ? WriteValue(param, *value) : *entry);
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
