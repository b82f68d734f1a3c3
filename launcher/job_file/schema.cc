// keys.h lists each map's keys. This file adds how the maps nest, and how keys depend on each
// other.

#include "launcher/job_file/schema.h"

#include <map>
#include <set>

#include "absl/strings/str_replace.h"
#include "core/model/layer.h"
#include "core/model/model_family.h"
#include "core/model/optimizer.h"
#include "launcher/job_file/data_keys.h"
#include "launcher/job_file/keys.h"
#include "launcher/job_file/value_schema.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using Schemas = std::map<std::string, Json>;

// A job is whole, unless it `extends` another. Such an overlay may leave out or delete any key.
enum class Form { kWhole, kOverlay };

Json Types(const Strings& names) { return {{"type", names}}; }
Json Not(const Json& schema) { return {{"not", schema}}; }
Json If(const Json& condition, const Json& then) { return {{"if", condition}, {"then", then}}; }
Json Where(const std::string& key, const Json& schema) { return {{"properties", {{key, schema}}}}; }

// Matches a map that has `key`, with a value that matches `value`.
Json Sets(const std::string& key, const Json& value = Not(Types({"null"}))) {
  Json schema = Where(key, value);
  schema.update({{"type", "object"}, {"required", Strings{key}}});
  return schema;
}

Json Chooses(const std::string& key, const std::string& word) {
  return Sets(key, {{"const", word}});
}

Json Lacks(const std::string& key) { return {{"type", "object"}, {"not", Sets(key)}}; }

Json Refuses(const std::string& key, const std::string& why) {
  return Where(key, {{"type", "null"}, {"errorMessage", why}});
}

void AddRule(Json& schema, const Json& rule) { schema["allOf"].push_back(rule); }

Json OrNull(Json schema) {
  schema.at("type").push_back("null");
  if (schema.contains("enum")) schema["enum"].push_back(nullptr);
  return schema;
}

void AddKey(Form form, const Keys::Part& key, bool takes_null, Json value, Json& map) {
  if (!key.meaning.empty()) value["description"] = key.meaning;
  if (key.required && form == Form::kWhole) map["required"].push_back(key.name);
  map["properties"][key.name] = takes_null || form == Form::kOverlay ? OrNull(value) : value;
}

void AddSetting(Form form, const Keys::Setting& setting, Json& map) {
  const Param& param = setting.param;
  const std::string meaning =
      setting.meaning.empty() ? absl::StrCat("Takes ", DescribeParam(param), ".") : setting.meaning;
  AddKey(form, {param.name, meaning, param.required}, !param.required && !param.default_value,
         ValueSchema(param), map);
}

// `parts` must have exactly one schema for each of keys.parts.
Json Map(Form form, const Keys& keys, const Schemas& parts = {}) {
  Json map = Types({"object"});
  map["additionalProperties"] = false;
  for (const Keys::Setting& setting : keys.settings) AddSetting(form, setting, map);
  CHECK_EQ(parts.size(), keys.parts.size());
  for (const Keys::Part& part : keys.parts) {
    CHECK(parts.contains(part.name)) << part.name;
    AddKey(form, part, !part.required, parts.at(part.name), map);
  }
  return map;
}

// Restricts the setting `name` to `words`. It is for settings that name an entry of the registry.
Keys Naming(Keys keys, std::string_view name, const Strings& words) {
  for (auto& [param, meaning] : keys.settings) {
    if (param.name == name) param.words = words;
  }
  return keys;
}

Json AutoOrMap(Form form, const Keys& keys) {
  Json schema = Map(form, keys);
  schema["type"].push_back("string");
  schema.update({{"pattern", "^auto$"},
                 {"patternErrorMessage", "Must be auto, or as in {mean: 0.5, std: 0.25}."},
                 {"examples", Strings{"auto"}}});
  return schema;
}

Json Config(Form form, const FamilyDef& family) {
  const Keys keys = ConfigKeys(family.params);
  Schemas parts;
  for (const Keys::Part& part : keys.parts)
    parts[part.name] = Map(form, ConfigKeys(family.params, part.name));
  Json schema = Map(form, keys, parts);
  if (parts.contains("rope_scaling")) {  // The other forms that UnifyRopeSettings takes.
    Json& scaling = schema["properties"]["rope_scaling"]["properties"];
    scaling["rope_type"]["enum"].push_back("default");
    scaling["type"] = scaling["rope_type"];
    scaling["rope_theta"] = schema["properties"]["rope_theta"];
    schema["properties"]["rope_parameters"] = Types({"object", "null"});
  }
  for (const auto& [key, text] : family.fixed) {
    const Json value = Json::accept(text) ? Json::parse(text) : Json(text);
    schema["properties"][key]["enum"] = value.is_null() ? Json::array() : Json::array({value});
    schema["properties"][key]["enum"].push_back(nullptr);
  }
  schema["properties"]["model_type"] = true;
  for (const std::string& glob : family.ignored) {
    const std::string pattern = absl::StrReplaceAll(glob, {{".", "[.]"}, {"*", ".*"}, {"?", "."}});
    schema["patternProperties"][absl::StrCat("^", pattern, "$")] = true;
  }
  // A null also removes any key of a pretrained folder's config.json.
  if (form == Form::kOverlay) schema["additionalProperties"] = Types({"null"});
  return OrNull(schema);
}

class Writer {
 public:
  Writer(const Registry& registry, const BackEndChoices& choices, Form form, Json& definitions)
      : registry_(registry), choices_(choices), form_(form), definitions_(definitions) {}

  Json Job() {
    Define("layer", Layer());
    Json job = Map(
        form_, Naming(RootKeys(), "device", choices_.devices),
        {{"extends", ValueSchema(Optional("extends", ParamType::kPath))},
         {"data", Data()},
         {"model", Model()},
         {"loss", Component<LossDef>("loss", LossKeys)},
         {"optimizer", Component<OptimizerDef>("optimizer", OptimizerKeys, {{"groups", Groups()}})},
         {"schedule", Schedule()},
         {"train", Train()},
         {"checkpoint", Map(form_, CheckpointKeys(), {{"best", Map(form_, BestKeys())}})},
         {"checks", Map(form_, ChecksKeys())},
         {"cluster", Map(form_, Naming(ClusterKeys(), "communicator", choices_.communicators))},
         {"plugins", ValueSchema(Optional("plugins", ParamType::kStrings))}});
    if (form_ == Form::kWhole) AddRule(job, NeedsTargets());
    return Define("job", job);
  }

 private:
  static std::string NameOf(Form form, const std::string& name) {
    return form == Form::kOverlay ? "overlay." + name : name;
  }

  static Json Ref(Form form, const std::string& name) {
    return {{"$ref", "#/definitions/" + NameOf(form, name)}};
  }

  Json Define(const std::string& name, const Json& schema) {
    definitions_[NameOf(form_, name)] = schema;
    return Ref(form_, name);
  }

  // Matches a map whose other keys depend on the variant that its `choice` setting names.
  Json Variants(const std::string& title, Param choice, const Schemas& variants) {
    choice.words.clear();
    Json schema = Types({"object"});
    Json all = Json::array();
    for (const auto& [word, variant] : variants) {
      choice.words.push_back(word);
      all.push_back(Define(absl::StrCat(title, ".", word), variant));
      AddRule(schema, If(Chooses(choice.name, word), all.back()));
    }
    AddSetting(form_, {choice, "Decides what the other keys are."}, schema);
    if (form_ == Form::kOverlay) {  // The extended file may have chosen any variant.
      AddRule(schema, If(Lacks(choice.name), {{"anyOf", all}}));
    } else if (choice.default_value) {
      const auto& word = std::get<std::string>(*choice.default_value);
      AddRule(schema, If(Lacks(choice.name), Ref(form_, absl::StrCat(title, ".", word))));
    }
    return schema;
  }

  template <typename Def>
  Json Component(const std::string& title, Keys (*keys_of)(const Params&),
                 const Schemas& parts = {}) {
    Schemas variants;
    for (const std::string& name : registry_.Names<Def>()) {
      variants[name] = Map(form_, keys_of((*registry_.Find<Def>(name))->params), parts);
    }
    return Variants(title, TypeParam(), variants);
  }

  Json Source(const std::string& title, bool is_training) {
    Schemas variants;
    for (const std::string& format : formats_) {
      const auto inherited = is_training ? std::nullopt : std::optional(format);
      Json& source = variants[format] =
          Map(form_, WithOptionalTargets(SourceKeys(format, inherited)));
      if (!source["properties"].contains("text")) continue;
      source["properties"]["text"]["maxItems"] = 2;
      for (const char* key : {"features", "exclude", "missing"})
        AddRule(source, If(Sets("text"), Refuses(key, "With text, no column is a feature.")));
      if (is_training && form_ == Form::kWhole)
        AddRule(source, If(Lacks("text"), Refuses("sequence_length", "This goes with text.")));
    }
    Json& inputs = variants["npy"]["properties"]["inputs"];
    inputs.update({{"additionalProperties", inputs}, {"minProperties", 1}});
    inputs["type"].push_back("object");
    Param format = FormatParam(std::nullopt);
    format.required = is_training;
    return Variants(title, format, variants);
  }

  Json Augment() const {
    Json augment = Map(form_, AugmentKeys());
    Json settings = Map(form_, ResizedCropKeys());
    for (Json& range : settings["properties"]) {
      range["type"] = form_ == Form::kWhole ? Strings{"array"} : Strings{"array", "null"};
      range.update({{"minItems", 2}, {"maxItems", 2}});
    }
    Json& crop = augment["properties"]["random_resized_crop"];
    crop["type"].push_back("object");
    crop.update({{"properties", settings["properties"]}, {"additionalProperties", false}});
    return augment;
  }

  // Only the loss `model` does without targets.
  static Json NeedsTargets() {
    const auto needs = [](const Strings& formats, const char* key) {
      return If(Sets("format", {{"enum", formats}}), Sets(key));
    };
    const Json arrays = needs({"idx", "npy"}, "targets");
    Json data = Where("train", arrays);
    AddRule(data, Where("train", needs({"csv", "jsonl", "parquet"}, "target")));
    AddRule(data, Where("eval", If(Sets("inputs"), Sets("targets"))));
    return If(Not(Sets("loss", Chooses("type", "model"))), Where("data", data));
  }

  Json Data() {
    Json eval = Types({"object"});
    eval.update({{"if", Sets("split")},
                 {"then", Map(form_, SplitKeys())},
                 {"else", OrNull(Source("data.eval", /*is_training=*/false))}});
    Json data = Map(form_, DataKeys(),
                    {{"train", Source("data.train", /*is_training=*/true)},
                     {"eval", eval},
                     {"normalize", AutoOrMap(form_, NormalizeKeys())},
                     {"normalize_targets", AutoOrMap(form_, NormalizeKeys())},
                     {"augment", Augment()}});
    if (form_ == Form::kOverlay) return data;
    const Json inherits = {{"allOf", Json::array({Lacks("format"), Lacks("split")})}};
    for (const std::string& format : formats_) {
      AddRule(data, If(Sets("train", Chooses("format", format)),
                       Where("eval", If(inherits, Ref(form_, "data.eval." + format)))));
    }
    const Json has_features = {{"allOf", Json::array({Sets("target"), Lacks("text")})}};
    AddRule(data, If(Sets("train", has_features),
                     Where("eval", Refuses("sequence_length", "This goes with text."))));
    return data;
  }

  // In an overlay, a list replaces the extended file's list, so its items must be whole. A map
  // changes single items by their index.
  Json ListOf(const std::string& item) const {
    Json schema = Types({"array"});
    schema["items"] = Ref(Form::kWhole, item);
    if (form_ == Form::kWhole) return schema;
    schema["type"].push_back("object");
    schema["patternProperties"]["^[0-9]+$"] = Ref(form_, item);
    schema["additionalProperties"] = false;
    return schema;
  }

  Json Layers() const {
    Json schema = ListOf("layer");
    schema["minItems"] = 1;
    return schema;
  }

  Json Groups() {
    Define("group", Map(form_, GroupKeys()));
    return ListOf("group");
  }

  Json Layer() {
    Schemas variants;
    for (const std::string& name : registry_.Names<LayerDef>()) {
      const LayerDef& def = **registry_.Find<LayerDef>(name);
      variants[name] = Map(form_, LayerKeys(def.params, def.repeats_layers, /*index=*/0),
                           def.repeats_layers ? Schemas{{"layers", Layers()}} : Schemas());
      // The default name differs from layer to layer.
      variants[name]["properties"]["name"].erase("default");
    }
    return Variants("layer", TypeParam(), variants);
  }

  Json Lora() const {
    Json lora = Map(form_, LoraKeys());
    lora["properties"]["target_modules"]["minItems"] = 1;
    return lora;
  }

  Json Model() {
    const Strings families = registry_.Names<FamilyDef>();
    Strings types = families;
    types.emplace_back("imported");
    Json model = Map(form_, Naming(ModelKeys(), "type", types),
                     {{"lora", Lora()}, {"config", Types({"object"})}, {"layers", Layers()}});
    for (const std::string& name : families) {
      const FamilyDef& family = **registry_.Find<FamilyDef>(name);
      const Json config = Define("config." + name, Config(form_, family));
      const bool needs_config =
          form_ == Form::kWhole && std::ranges::any_of(family.params, &Param::required);
      // With a pretrained folder, the job's `config` is an overlay on that folder's config.json.
      AddRule(model, If(Chooses("type", name),
                        {{"if", Sets("pretrained")},
                         {"then", Where("config", Ref(Form::kOverlay, "config." + name))},
                         {"else", Where("config", config)}}));
      if (needs_config) {
        AddRule(model, If({{"allOf", Json::array({Chooses("type", name), Lacks("pretrained")})}},
                          Sets("config")));
      }
    }
    const Json has_family = {{"anyOf", Json::array({Sets("type"), Sets("pretrained")})}};
    AddRule(model, If(has_family, Refuses("layers", "A family has layers of its own.")));
    const Json is_imported = Chooses("type", "imported");
    for (const char* key : {"type", "pretrained", "read_config", "layers"})
      AddRule(model, If(Sets("graph"), Refuses(key, "A graph is a whole model.")));
    for (const char* key : {"lora", "adapter", "config", "overrides"}) {
      AddRule(model, If({{"anyOf", Json::array({Sets("graph"), is_imported})}},
                        Refuses(key, "This does not go with an imported model.")));
    }
    if (form_ == Form::kOverlay) return model;
    AddRule(model, If(is_imported, Sets("pretrained")));
    AddRule(model, If({{"allOf", Json::array({Not(has_family), Lacks("graph")})}}, Sets("layers")));
    for (const char* key : {"config", "read_config"}) {
      AddRule(model, If(Not(has_family), Refuses(key, "This goes with a type, such as gpt2.")));
    }
    return model;
  }

  Json Schedule() {
    const Param type = ScheduleTypeParam();
    Schemas variants;
    for (const std::string& word : type.words) variants[word] = Map(form_, ScheduleKeys(word));
    return Variants("schedule", type, variants);
  }

  Json Train() const {
    Json train = Map(form_, TrainKeys(), {{"early_stopping", Map(form_, EarlyStoppingKeys())}});
    AddRule(train, If(Sets("epochs"), Refuses("steps", "Set steps or epochs, not both.")));
    if (form_ == Form::kWhole) AddRule(train, If(Sets("ema_warmup"), Sets("ema_decay")));
    return train;
  }

  const Registry& registry_;
  const BackEndChoices& choices_;
  const Form form_;
  Json& definitions_;
  const Strings formats_ = FormatParam(std::nullopt).words;
};

Json Describe(const Registry& registry, const BackEndChoices& choices) {
  Json schema = {{"$schema", "http://json-schema.org/draft-07/schema#"},
                 {"title", "Lockstep job"},
                 {"if", Sets("extends")}};
  Json definitions;
  schema["then"] = Writer(registry, choices, Form::kOverlay, definitions).Job();
  schema["else"] = Writer(registry, choices, Form::kWhole, definitions).Job();
  schema["definitions"] = std::move(definitions);
  return schema;
}

// Finds the keys that `schema` describes, in each of its branches.
void CollectKeys(const Json& root, const Json& schema, const std::string& prefix,
                 std::set<std::string>& keys) {
  if (!schema.is_object()) return;
  for (const auto& [word, inner] : schema.items()) {
    if (word == "$ref") {
      CollectKeys(root, root.at(Json::json_pointer(inner.get<std::string>().substr(1))), prefix,
                  keys);
    } else if (word == "then" || word == "else") {
      CollectKeys(root, inner, prefix, keys);
    } else if (word == "allOf") {
      for (const Json& rule : inner) CollectKeys(root, rule, prefix, keys);
    } else if (word == "properties") {
      for (const auto& [key, value] : inner.items()) {
        if (value.contains("description") && value["type"][0] != "object")
          keys.insert(prefix + key);
        CollectKeys(root, value, absl::StrCat(prefix, key, "."), keys);
      }
    }
  }
}

}  // namespace

std::string JobSchema(const Registry& registry, const BackEndChoices& choices) {
  return Describe(registry, choices).dump(1) + "\n";
}

Strings DottedKeys(const Registry& registry) {
  const Json schema = Describe(registry, {});
  std::set<std::string> keys;
  CollectKeys(schema, schema["else"], "", keys);
  keys.erase("extends");  // --set cannot set `extends`.
  return {keys.begin(), keys.end()};
}

Strings KeysNamed(const Registry& registry, std::string_view name) {
  Strings keys = DottedKeys(registry);
  std::erase_if(keys, [&](const std::string& key) {
    return key != name && !key.ends_with(absl::StrCat(".", name));
  });
  return keys;
}

}  // namespace lockstep
