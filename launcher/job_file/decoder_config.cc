#include "launcher/job_file/decoder_config.h"

#include <algorithm>
#include <optional>

#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Kind = YamlNode::Kind;

// Removes an entry, and gives it under the key `as` unless it is null.
std::optional<YamlNode> TakeEntry(YamlNode& map, std::string_view key, std::string_view as) {
  const auto found = std::ranges::find(map.children, key, &YamlNode::key);
  if (found == map.children.end()) return std::nullopt;
  YamlNode entry = std::move(*found);
  map.children.erase(found);
  entry.key = as;
  return entry.is(Kind::kNull) ? std::nullopt : std::optional(std::move(entry));
}

bool HoldsMap(const YamlNode& map, std::string_view key) {
  return map.Find(key) != nullptr && map.Find(key)->is(Kind::kMap);
}

// Moves what is no scaling from one set of rotary parameters to the config. The rest stays, or else
// the set becomes null.
void SplitRopeSet(YamlNode& set, std::string_view theta_key, YamlNode& config) {
  if (auto theta = TakeEntry(set, "rope_theta", theta_key)) config.Put(*std::move(theta));
  constexpr std::string_view kPartial = "partial_rotary_factor";
  if (auto share = TakeEntry(set, kPartial, kPartial)) config.Put(*std::move(share));
  std::optional<YamlNode> type = TakeEntry(set, "type", "rope_type");
  if (auto newer = TakeEntry(set, "rope_type", "rope_type")) type = std::move(newer);
  if (type && type->text != "default") set.Put(*std::move(type));
  std::erase_if(set.children, [](const YamlNode& entry) { return entry.is(Kind::kNull); });
  if (set.children.empty()) set.kind = Kind::kNull;
}

}  // namespace

void TakeTextConfig(nlohmann::json& config) {
  if (!config.contains("text_config") || !config["text_config"].is_object() ||
      config["model_type"] != "gemma3")
    return;
  nlohmann::json text = config["text_config"];
  for (const char* key : {"text_config", "vision_config", "mm_tokens_per_image", "boi_token_index",
                          "eoi_token_index", "image_token_index"}) {
    config.erase(key);
  }
  for (const auto& [key, value] : config.items()) {
    if (!value.is_null()) text[key] = value;
  }
  text["model_type"] = "gemma3_text";
  config = std::move(text);
}

void UnifyRopeSettings(YamlNode& config) {
  std::optional<YamlNode> scaling;
  if (HoldsMap(config, "rope_parameters")) {
    YamlNode sets = *TakeEntry(config, "rope_parameters", "rope_parameters");
    if (HoldsMap(sets, "sliding_attention")) {
      YamlNode& local = *sets.Find("sliding_attention");
      SplitRopeSet(local, "rope_local_base_freq", config);
      if (local.is(Kind::kNull)) TakeEntry(sets, "sliding_attention", "");
    }
    if (HoldsMap(sets, "full_attention")) {
      scaling = TakeEntry(sets, "full_attention", "rope_scaling");
      if (!sets.children.empty()) config.Put(std::move(sets));
    } else {
      scaling = std::move(sets);
      scaling->key = "rope_scaling";
    }
    SplitRopeSet(*scaling, "rope_theta", config);
  } else if (const YamlNode* other = config.Find("rope_parameters")) {
    scaling = *other;  // A null means no scaling, and reading anything else gives the error.
    scaling->key = "rope_scaling";
    TakeEntry(config, "rope_parameters", "");
  }
  if (HoldsMap(config, "rope_scaling")) {
    scaling = TakeEntry(config, "rope_scaling", "rope_scaling");
    SplitRopeSet(*scaling, "rope_theta", config);
  } else if (const YamlNode* other = config.Find("rope_scaling");
             other && !other->is(Kind::kNull)) {
    return;  // Reading it gives the error.
  }
  if (scaling) config.Put(*std::move(scaling));
}

}  // namespace lockstep
