#include "launcher/job_file/model_section.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "core/base/file.h"
#include "core/model/model_family.h"
#include "launcher/job_file/component.h"
#include "launcher/job_file/decoder_config.h"
#include "launcher/job_file/graph_model.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/lora_section.h"
#include "launcher/job_file/published_config.h"
#include "launcher/job_file/published_vision.h"
#include "launcher/job_file/values.h"

namespace lockstep {
namespace {

using Kind = YamlNode::Kind;

absl::StatusOr<std::vector<LayerSpec>> ReadLayers(const Registry& registry, const Section& owner,
                                                  std::string_view title);

absl::StatusOr<LayerSpec> ReadLayer(const Registry& registry, YamlNode& node, size_t index) {
  LS_TRY_ASSIGN(Section section, Section::Of(node, absl::StrCat("layer ", index)));
  const absl::StatusOr<const LayerDef*> found = FindType<LayerDef>(registry, section);
  if (const YamlNode* type = section.Get("type");
      !found.ok() && type != nullptr && absl::EndsWithIgnoreCase(type->text, "softmax")) {
    return Invalid(type->origin, ": there is no ", type->text,
                   " layer, as cross_entropy and predict apply it themselves; remove it");
  }
  LS_TRY_ASSIGN(const LayerDef* def, found);
  LS_TRY_ASSIGN(const Attrs all, section.Read(LayerKeys(def->params, def->repeats_layers, index)));
  const Component layer = ComponentOf(section, def->params, all);
  const std::string& name = all.GetString("name");
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '.' || c == '-';
  };
  if (!std::ranges::all_of(name, allowed)) {
    return Invalid(section.OriginOf("name"), ": the name '", name,
                   "' may hold only ASCII letters, digits, '_', '.' and '-'");
  }
  LayerSpec spec = {layer.type, layer.attrs, name, OptionalStrings(all, "inputs"), layer.origin};
  if (def->repeats_layers) {
    LS_TRY_ASSIGN(spec.layers, ReadLayers(registry, section, "the block's 'layers'"));
  }
  return spec;
}

absl::StatusOr<std::vector<LayerSpec>> ReadLayers(const Registry& registry, const Section& owner,
                                                  std::string_view title) {
  YamlNode* list = owner.Get("layers");
  if (list == nullptr || !list->is(Kind::kList) || list->children.empty()) {
    return Invalid(owner.OriginOf("layers"), ": ", title, " must be a list of layers, each as in ",
                   "- {type: linear, out_features: 10}");
  }
  std::vector<LayerSpec> layers;
  for (YamlNode& node : list->children) {
    LS_TRY_ASSIGN(LayerSpec layer, ReadLayer(registry, node, layers.size()));
    layers.push_back(std::move(layer));
  }
  return layers;
}

// Fills in `type` and `config` from the pretrained folder's config.json. The job's own settings
// take precedence. `read_config` is then set to false, as the resolved job needs no config.json.
absl::Status AdoptPublishedConfig(const Registry& registry, const DataSpec& data, YamlNode& node) {
  Section model = *Section::Of(node, "model");
  const std::string origin = model.OriginOf("pretrained");
  const Keys keys = ModelKeys();
  const Param& flag = keys.ParamOf("read_config");
  if (const YamlNode* given = model.Get(flag.name)) {
    LS_TRY_ASSIGN(const Attr reads, ReadValue(flag, *given));
    if (!std::get<bool>(reads)) return absl::OkStatus();
  }
  LS_TRY_ASSIGN(const std::string folder, ReadFolder(model, "pretrained"));
  // A job that names its type is valid without the folder. Opening the weights gives the error.
  if (!Exists(folder) && model.Get("type") != nullptr && model.Get("weights") == nullptr) {
    return absl::OkStatus();
  }
  LS_TRY_ASSIGN(PublishedConfig published, ReadPublishedConfig(registry, folder, origin));
  if (const YamlNode* type = model.Get("type"); type != nullptr && type->text != published.type) {
    return Invalid(type->origin, ": 'type' is ", type->text, " but ", folder, " holds a ",
                   published.type, "; remove 'type'");
  }
  YamlNode& config = published.settings;
  if (data.train.format == "image_folder" || data.train.format == "npy" ||
      data.train.format == "idx") {
    // The data decides the number of classes; see SettleNumClasses.
    std::erase_if(config.children, [](const YamlNode& e) { return e.key == FamilyDef::kClasses; });
  }
  if (model.Get("config") != nullptr) {
    LS_TRY(model.Require("config").status());
    UnifyRopeSettings(*model.Get("config"));
    for (YamlNode& entry : model.Get("config")->children) {
      const bool is_published = config.Find(entry.key) != nullptr;
      if (is_published && entry.is(Kind::kNull)) {
        std::erase_if(config.children, [&](const YamlNode& e) { return e.key == entry.key; });
      } else {
        config.Put(std::move(entry));
      }
    }
  }
  LS_TRY(CheckAllAreImplemented(**registry.Find<FamilyDef>(published.type), config, folder));
  config.key = "config";
  config.origin = model.OriginOf("config");
  node.Put(std::move(config));
  node.Put({Kind::kScalar, "type", origin, published.type});
  node.Put({Kind::kScalar, flag.name, origin, "false"});
  return absl::OkStatus();
}

absl::StatusOr<Attrs> ReadConfigSection(const Params& params, Section& config) {
  const Keys keys = ConfigKeys(params);
  LS_TRY_ASSIGN(Attrs attrs, config.Read(keys));
  for (const Keys::Part& part : keys.parts) {
    if (config.Get(part.name) == nullptr) continue;
    LS_TRY_ASSIGN(Section inner, config.Require(part.name));
    LS_TRY_ASSIGN(const Attrs own, inner.Read(ConfigKeys(params, part.name)));
    for (const auto& [name, value] : own.entries())
      attrs.Set(absl::StrCat(part.name, ".", name), value);
  }
  return attrs;
}

absl::Status ReadFamily(const Registry& registry, Section& model, Job& job) {
  ModelSpec& spec = job.model;
  spec.origin = model.OriginOf("type");
  if (model.Get("layers") != nullptr) {
    return Invalid(model.OriginOf("layers"), ": the model has both 'layers' and '",
                   spec.pretrained.empty() ? "type" : "pretrained", "'; keep one");
  }
  LS_TRY_ASSIGN(const FamilyDef* family, At(spec.origin, registry.Find<FamilyDef>(spec.family)));
  model.AddEmptyIfAbsent("config");
  LS_TRY_ASSIGN(Section config, model.Require("config"));
  UnifyRopeSettings(*model.Get("config"));
  LS_TRY(DropIdleSettings(*family, *model.Get("config")));
  LS_TRY_ASSIGN(spec.config, ReadConfigSection(family->params, config));
  LS_TRY(TakeImageDefaults(config, spec.config, job.data));
  return absl::OkStatus();
}

// The job keeps the list, so that a run still has it when the pretrained folder has gone.
void ListOverrides(const Registry& registry, YamlNode& node, ModelSpec& spec) {
  if (spec.pretrained.empty()) return;
  const auto published = ReadPublishedConfig(registry, spec.pretrained, spec.origin);
  if (!published.ok() || published->type != spec.family) return;
  spec.overrides =
      FindOverrides(**registry.Find<FamilyDef>(spec.family), published->settings, spec.config);
  const Keys keys = ModelKeys();
  const Param& param = keys.ParamOf("overrides");
  std::erase_if(node.children, [&](const YamlNode& entry) { return entry.key == param.name; });
  if (!spec.overrides.empty()) node.Put(WriteValue(param, spec.overrides)).origin = spec.origin;
}

// Whether the job's pretrained model goes through the importer. Only classifiers can, and a job
// with a `config` means a family's.
bool FallsBackOnImporter(const Registry& registry, const DataSpec& data, const Section& model) {
  if (const YamlNode* type = model.Get("type")) return type->text == kImportedType;
  const std::string& format = data.train.format;
  if (format == "text" || format == "tokens" || format == "chat") return false;
  const std::string folder = ReadFolder(model, "pretrained").value_or("");
  return !folder.empty() && LacksFamily(registry, folder, model.Get("config") != nullptr);
}

// Reads a model that is a graph, or that the importer is to turn into one.
absl::Status ReadGraphModel(YamlNode& node, Job& job) {
  Section model = *Section::Of(node, "model");
  ModelSpec& spec = job.model;
  const bool is_exported = model.Get("graph") != nullptr;
  spec.origin = model.OriginOf(is_exported ? "graph" : "pretrained");
  const std::string what = is_exported ? "a 'graph'" : "an imported model";
  for (const char* key : {"lora", "adapter"}) {
    if (model.Get(key) == nullptr) continue;
    return Invalid(model.OriginOf(key), ": LoRA is not implemented for ", what, "; remove '", key,
                   "', and use model.freeze to train a part of it");
  }
  Strings foreign = {"layers", "config", "overrides"};
  if (is_exported) foreign.insert(foreign.begin(), {"type", "pretrained", "read_config"});
  for (const std::string& key : foreign) {
    if (model.Get(key) == nullptr) continue;
    return Invalid(model.OriginOf(key), ": '", key, "' does not go with ", what,
                   is_exported ? "; keep one" : "; remove it");
  }
  if (!is_exported) {
    if (model.Get("pretrained") == nullptr) {
      return Invalid(model.OriginOf("type"), ": the type ", kImportedType,
                     " needs 'pretrained'; for your own model, give a 'graph' instead");
    }
    LS_TRY_ASSIGN(spec.pretrained, ReadFolder(model, "pretrained"));
    job.data.pretrained = spec.pretrained;
    // A run's job then says what it is without the folder.
    node.Put({Kind::kScalar, "type", spec.origin, std::string(kImportedType)});
    node.Put({Kind::kScalar, "read_config", spec.origin, "false"});
  }
  LS_TRY_ASSIGN(const Attrs attrs, model.Read(ModelKeys()));
  if (is_exported) spec.graph = attrs.GetString("graph");
  if (attrs.Has("weights")) spec.weights = attrs.GetString("weights");
  spec.freeze = {OptionalStrings(attrs, "freeze"), model.OriginOf("freeze")};
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadModel(const Registry& registry, const Section& root, Job& job) {
  LS_TRY_ASSIGN(Section model, root.Require("model"));
  if (model.Get("graph") != nullptr || FallsBackOnImporter(registry, job.data, model))
    return ReadGraphModel(*root.Get("model"), job);
  LS_TRY(CheckAdapterIsNotTheModel(model));
  if (model.Get("pretrained") != nullptr) {
    LS_TRY(AdoptPublishedConfig(registry, job.data, *root.Get("model")));
  }
  ModelSpec& spec = job.model;
  LS_TRY_ASSIGN(spec.pretrained, ReadFolder(model, "pretrained"));
  LS_TRY(ReadLora(registry, *root.Get("model"), spec));
  LS_TRY_ASSIGN(const Attrs attrs, model.Read(ModelKeys()));
  if (attrs.Has("weights")) spec.weights = attrs.GetString("weights");
  job.data.pretrained = spec.pretrained;
  spec.overrides = OptionalStrings(attrs, "overrides");
  spec.freeze = {OptionalStrings(attrs, "freeze"), model.OriginOf("freeze")};
  if (attrs.Has("type")) {
    spec.family = attrs.GetString("type");
    LS_TRY(ReadFamily(registry, model, job));
    ListOverrides(registry, *root.Get("model"), spec);
    return absl::OkStatus();
  }
  for (const char* key : {"config", "read_config"}) {
    if (model.Get(key) == nullptr) continue;
    return Invalid(model.OriginOf(key), ": '", key, "' goes with a 'type', such as gpt2; add that");
  }
  LS_TRY_ASSIGN(spec.layers, ReadLayers(registry, model, "model.layers"));
  return absl::OkStatus();
}

}  // namespace lockstep
