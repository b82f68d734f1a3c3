#include "core/state/stored_adapters.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "core/base/text.h"
#include "core/state/adapters.h"

namespace lockstep {
namespace {

template <typename Names, typename Others>
Strings NamesNotIn(const Names& names, const Others& others) {
  Strings rest;
  std::ranges::copy_if(names, std::back_inserter(rest), [&](const std::string& name) {
    return std::ranges::find(others, name) == others.end();
  });
  return rest;
}

std::string ListModules(const Strings& modules) { return ListFirst(modules, 3, ListEnd::kCount); }

absl::Status CheckModulesAgree(const StoredAdapters& stored, const Model& model) {
  const std::set<std::string> modules = ModulesWithAdapters(stored.tensors);
  if (const Strings unknown = NamesNotIn(modules, model.linear_modules); !unknown.empty()) {
    return Invalid("it has adapters for ", ListModules(unknown), ", which this model lacks; ",
                   "name the model that they were trained on");
  }
  if (const Strings dropped = NamesNotIn(modules, model.adapted); !dropped.empty()) {
    return Invalid("it has trained adapters for ", ListModules(dropped),
                   ", which model.lora.target_modules leaves out; add them there",
                   stored.are_from_peft ? ", or remove that key" : "");
  }
  const Strings absent = NamesNotIn(model.adapted, modules);
  if (absent.empty() || !stored.are_from_peft) return absl::OkStatus();
  return Invalid("it has no adapters for ", ListModules(absent),
                 ", which target_modules includes; remove that key from model.lora, or else name "
                 "the model that the adapter was trained on");
}

absl::Status CheckMatricesFit(const StoredAdapters& stored, const Model& model,
                              const LoraSpec& lora) {
  for (const std::string& module : ModulesWithAdapters(stored.tensors)) {
    for (const std::string_view suffix : {LoraSpec::kA, LoraSpec::kB}) {
      const std::string name = absl::StrCat(module, suffix);
      if (!stored.tensors.contains(name)) return Invalid("it lacks ", name, "; save it again");
      const Shape& had = stored.tensors.at(name).spec.shape;
      const Shape& has = FindVariable(model, name)->spec.shape;
      if (had == has) continue;
      if (suffix == LoraSpec::kA && had.size() == 2 && had[1] == has[1])
        return Invalid("its adapters have r ", had[0], ", but the job's r is ", lora.r,
                       "; set that");
      return Invalid("tensor '", name, "' is ", FormatShape(had), " but the model's is ",
                     FormatShape(has), "; name the model that it was trained on");
    }
  }
  double scaling = 0;
  if (!absl::SimpleAtod(stored.scaling, &scaling) || scaling == lora.scaling())
    return absl::OkStatus();
  return Invalid("its adapters were trained with a scaling of ", stored.scaling,
                 ", but model.lora gives ", FormatNumber(lora.scaling()),
                 "; set lora_alpha and use_rslora as in their run's job.yaml");
}

// PEFT stores a base weight again if it adapts the head, and loads it over the model's own.
absl::Status CheckIsCopy(const Model& model, const Variable& variable, const TensorSource& copy,
                         const TensorSources& weights) {
  for (const auto& [name, source] : weights) {
    if (FindVariable(model, name) != &variable || !IsFloating(copy.spec.dtype)) continue;
    LS_TRY_ASSIGN(const bool is_copy,
                  AreEqual(Converted(copy, DType::kF32), Converted(source, DType::kF32)));
    if (is_copy) return absl::OkStatus();
  }
  return Invalid("it also replaces the base model's '", variable.name,
                 "', which is not implemented; merge it with PEFT's merge_and_unload, and name the "
                 "result as model.pretrained");
}

absl::Status AddStoredTensors(const StoredAdapters& stored, const Model& model,
                              TensorSources& weights) {
  for (const auto& [name, source] : stored.tensors) {
    const Variable* variable = FindVariable(model, name);
    if (variable == nullptr) {
      return Invalid("tensor '", name, "' is neither the model's nor a linear layer's adapter; ",
                     "merge it with PEFT's merge_and_unload, and name the result as "
                     "model.pretrained");
    }
    if (variable->is_parameter && !variable->is_adapter) {
      LS_TRY(CheckIsCopy(model, *variable, source, weights));
    } else {
      LS_TRY_ASSIGN(weights[name], MatchTensor(*variable, source, {.origin = stored.path}));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StoredAdapters::AddTo(const Model& model, const std::optional<LoraSpec>& lora,
                                   TensorSources& weights, Strings& drawn) const {
  for (const Variable& variable : model.variables) {
    if (variable.is_adapter && !tensors.contains(variable.name)) drawn.push_back(variable.name);
  }
  if (path.empty()) return absl::OkStatus();
  const auto is_the_models_own = [&](const auto& entry) {
    return FindVariable(model, entry.first) != nullptr;
  };
  if (!lora && std::ranges::all_of(tensors, is_the_models_own)) {  // Its layers have such names.
    weights.insert(tensors.begin(), tensors.end());
    return absl::OkStatus();
  }
  if (!lora) {
    return Invalid(path, " holds LoRA adapters, but the job has no model.lora; copy that from ",
                   "their run's job.yaml or, to train all the weights, name the folder that ",
                   "`lockstep export` makes of the run as model.pretrained");
  }
  LS_TRY(At(path, CheckModulesAgree(*this, model)));
  LS_TRY(At(path, CheckMatricesFit(*this, model, *lora)));
  return At(path, AddStoredTensors(*this, model, weights));
}

std::optional<std::string> StoredAdapters::DescribeNewOnes(const Model& model) const {
  const Strings added = NamesNotIn(model.adapted, ModulesWithAdapters(tensors));
  if (path.empty() || added.empty()) return std::nullopt;
  return absl::StrCat(path, " has no adapters for ", ListModules(added), ", so those are new");
}

}  // namespace lockstep
