#include "launcher/job_file/model_section.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "core/train/layer.h"
#include "launcher/job_file/component.h"

namespace lockstep {
namespace {

using enum ParamType;

absl::StatusOr<LayerSpec> ReadLayer(const Registry& registry, YamlNode& node, size_t index) {
  LS_TRY_ASSIGN(Section section, Section::Of(node, absl::StrCat("layer ", index)));
  Attrs all;
  const Params common = {{"name", kString, absl::StrCat(index)}, Optional("inputs", kStrings)};
  LS_TRY_ASSIGN(Component layer, ReadComponent<LayerDef>(registry, section, common, all));
  const std::string& name = all.GetString("name");
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '.' || c == '-';
  };
  if (!std::ranges::all_of(name, allowed)) {
    return Invalid(section.OriginOf("name"), ": the name '", name,
                   "' may hold only ASCII letters, digits, '_', '.' and '-'");
  }
  return LayerSpec{layer.type, layer.attrs, name, OptionalStrings(all, "inputs"), layer.origin};
}

}  // namespace

absl::Status ReadModel(const Registry& registry, const Section& root, ModelSpec& spec) {
  LS_TRY_ASSIGN(Section model, root.Require("model"));
  LS_TRY_ASSIGN(const Attrs attrs,
                model.Read({.params = {Optional("weights", kPath), Optional("freeze", kStrings)},
                            .nested = {"layers"},
                            .unavailable = {"type", "config", "pretrained"}}));
  if (attrs.Has("weights")) spec.weights = attrs.GetString("weights");
  spec.freeze = {OptionalStrings(attrs, "freeze"), model.OriginOf("freeze")};
  YamlNode* layers = model.Get("layers");
  if (layers == nullptr || !layers->is(YamlNode::Kind::kList) || layers->children.empty()) {
    return Invalid(model.OriginOf("layers"), ": model.layers must be a list of layers, each as in ",
                   "- {type: linear, out_features: 10}");
  }
  for (YamlNode& node : layers->children) {
    LS_TRY_ASSIGN(LayerSpec layer, ReadLayer(registry, node, spec.layers.size()));
    spec.layers.push_back(std::move(layer));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
