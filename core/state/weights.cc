#include "core/state/weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/model/initial_values.h"
#include "core/tensor/convert.h"

namespace lockstep {
namespace {

template <typename T, typename Byte>
std::span<T> ElementsAt(Byte* data, const TensorSpec& spec) {
  return {reinterpret_cast<T*>(data), static_cast<size_t>(spec.elements())};
}

absl::Status CheckFinite(const Variable& variable, const char* data) {
  const auto finite = [](float x) { return std::isfinite(x); };
  if (variable.spec.dtype != DType::kF32 ||
      std::ranges::all_of(ElementsAt<const float>(data, variable.spec), finite)) {
    return absl::OkStatus();
  }
  return NonFinite("tensor '", variable.name, "' holds NaN or infinity");
}

// A file may hold a shared tensor under any of its names, or under several.
absl::Status MergeAliases(const Model& model, NamedTensors& stored) {
  for (const auto& [alias, name] : model.aliases) {
    const auto entry = stored.extract(alias);
    if (entry.empty()) continue;
    const TensorView& copy = entry.mapped();
    const TensorView& first = stored.try_emplace(name, copy).first->second;
    if (first.spec != copy.spec || std::memcmp(first.data, copy.data, copy.spec.bytes()) != 0) {
      return Invalid("tensors '", alias, "' and '", name,
                     "' differ, but the model ties them; untie them, or choose another file");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckNames(const Model& model, NamedTensors stored, const ReadOptions& options) {
  Strings missing;
  for (const Variable& variable : model.variables) {
    // As in PyTorch, a file may lack batch norm's counter.
    const bool is_counter = !IsFloating(variable.spec.dtype);
    if (stored.erase(variable.name) == 0 && !is_counter) missing.push_back(variable.name);
  }
  Strings extra;
  for (const auto& [name, view] : stored) extra.push_back(name);
  const auto list = [](const Strings& names) { return ListFirst(names, 4, ListEnd::kCount); };
  Strings faults;
  if (!missing.empty()) faults.push_back("it lacks " + list(missing));
  if (!extra.empty()) faults.push_back("the model has no " + list(extra));
  if (faults.empty()) return absl::OkStatus();
  const bool is_wrapped = !extra.empty() && extra.front().starts_with("module.");
  std::string advice = options.advice;
  if (advice.empty())
    advice = "give the layers the names that the file uses, or choose another file";
  if (is_wrapped) advice = "save model.module.state_dict() rather than DDP's own";
  return Invalid("the weights do not match the model: ", absl::StrJoin(faults, ", and "), "; ",
                 advice);
}

absl::Status ReadTensor(const Variable& variable, const TensorView& stored,
                        const std::string& advice, char* data) {
  if (stored.spec.shape != variable.spec.shape ||
      IsFloating(stored.spec.dtype) != IsFloating(variable.spec.dtype)) {
    return Invalid("tensor '", variable.name, "' is ", FormatSpec(stored.spec),
                   " but the model's is ", FormatSpec(variable.spec), "; ",
                   advice.empty() ? "change the layer to match, or choose another file" : advice);
  }
  if (variable.spec.dtype == DType::kI64) {
    ReadElements(stored, 0, ElementsAt<int64_t>(data, variable.spec));
  } else {
    ReadElements(stored, 0, ElementsAt<float>(data, variable.spec));
  }
  const absl::Status finite = CheckFinite(variable, data);
  return finite.ok() ? finite : Invalid(finite.message(), "; choose another file");
}

}  // namespace

HostWeights DrawWeights(const Model& model, const StateLayout& layout, uint64_t seed) {
  HostWeights weights(layout.weights_bytes());
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    Initialize(model.variables[i], seed, weights.data() + layout.Weight(i).offset);
  }
  return weights;
}

absl::StatusOr<HostWeights> ParseWeights(const Model& model, const StateLayout& layout,
                                         std::string_view file) {
  LS_TRY_ASSIGN(NamedTensors stored, ParseSafetensors(file));
  return ReadWeights(model, layout, std::move(stored), {});
}

absl::StatusOr<HostWeights> ReadWeights(const Model& model, const StateLayout& layout,
                                        NamedTensors stored, const ReadOptions& options) {
  LS_TRY(MergeAliases(model, stored));
  LS_TRY(CheckNames(model, stored, options));
  HostWeights weights(layout.weights_bytes());
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    const Variable& variable = model.variables[i];
    char* data = weights.data() + layout.Weight(i).offset;
    if (std::ranges::count(options.drawn, variable.name) > 0) {
      Initialize(variable, options.seed, data);
    } else if (stored.contains(variable.name)) {
      LS_TRY(ReadTensor(variable, stored.at(variable.name), options.advice, data));
    }
  }
  return weights;
}

absl::StatusOr<NamedTensors> NameWeights(const Model& model, const StateLayout& layout,
                                         std::span<const char> weights) {
  NamedTensors tensors;
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    const Variable& variable = model.variables[i];
    const char* data = weights.data() + layout.Weight(i).offset;
    LS_TRY(CheckFinite(variable, data));
    tensors[variable.name] = {variable.spec, data};
  }
  return tensors;
}

}  // namespace lockstep
