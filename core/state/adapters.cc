#include "core/state/adapters.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/state/weights_file.h"

namespace lockstep {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

}  // namespace

std::set<std::string> ModulesWithAdapters(const TensorSources& tensors) {
  std::set<std::string> modules;
  for (const auto& [name, source] : tensors) {
    std::string_view module = name;
    if (absl::ConsumeSuffix(&module, LoraSpec::kA) || absl::ConsumeSuffix(&module, LoraSpec::kB))
      modules.emplace(module);
  }
  return modules;
}

bool HoldsAdapters(const std::filesystem::path& weights) {
  const absl::StatusOr<WeightsFile> file = WeightsFile::Map(weights);
  return file.ok() && !ModulesWithAdapters(file->tensors).empty();
}

TensorSources ToPeftNames(const TensorSources& tensors) {
  TensorSources renamed;
  for (const auto& [name, source] : tensors) renamed[absl::StrCat(kPeftPrefix, name)] = source;
  return renamed;
}

// PEFT wraps a module that it adapts, and calls the original its base_layer.
TensorSources FromPeftNames(const TensorSources& tensors) {
  TensorSources renamed;
  for (const auto& [name, source] : tensors) {
    renamed[absl::StrReplaceAll(absl::StripPrefix(name, kPeftPrefix), {{".base_layer.", "."}})] =
        source;
  }
  return renamed;
}

bool HasPeftNames(const TensorSources& tensors) {
  return std::ranges::any_of(ModulesWithAdapters(tensors), [](const std::string& module) {
    return module.starts_with(kPeftPrefix);
  });
}

absl::Status ExplainMissingPeftWeights(const std::filesystem::path& folder) {
  if (!Exists(folder)) return Invalid(folder.string(), " does not exist; name PEFT's folder");
  return Invalid(folder.string(), " has no ", peft_file::kWeights, "; ",
                 Exists(folder / "adapter_model.bin")
                     ? "adapter_model.bin is a pickle, so load it with PEFT and call "
                       "save_pretrained again, with safe_serialization=True"
                     : "name the folder that PEFT's save_pretrained wrote");
}

const Variable* FindVariable(const Model& model, const std::string& name) {
  const auto alias = model.aliases.find(name);
  const auto found = std::ranges::find(
      model.variables, alias != model.aliases.end() ? alias->second : name, &Variable::name);
  return found != model.variables.end() ? &*found : nullptr;
}

// The shape of a square weight does not tell, but the product that reads it does.
bool IsFanInFanOut(const Model& model, const std::string& module) {
  const Variable* weight = FindVariable(model, module + ".weight");
  CHECK(weight != nullptr) << module;
  const auto& nodes = model.graph.nodes();
  const auto product = std::ranges::find_if(nodes, [&](const Node& node) {
    return node.attrs.Has("transpose_b") && std::ranges::count(node.inputs, weight->value) > 0;
  });
  CHECK(product != nodes.end()) << module;
  return !product->attrs.GetBool("transpose_b");
}

}  // namespace lockstep
