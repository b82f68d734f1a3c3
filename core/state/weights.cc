#include "core/state/weights.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/model/initial_values.h"

namespace lockstep {
namespace {

TensorSource Drawn(const Variable& variable, uint64_t seed) {
  return {variable.spec, [variable, seed](Range elements, std::string& buffer) {
            buffer.resize(elements.size() * SizeOf(variable.spec.dtype));
            Initialize(variable, seed, elements, buffer.data());
            return std::string_view(buffer);
          }};
}

// A file may hold a shared tensor under any of its names, or under several.
absl::Status MergeAliases(const Model& model, TensorSources& stored) {
  for (const auto& [alias, name] : model.aliases) {
    const auto entry = stored.extract(alias);
    if (entry.empty() || stored.try_emplace(name, entry.mapped()).second) continue;
    LS_TRY_ASSIGN(const bool are_equal, AreEqual(stored.at(name), entry.mapped()));
    if (!are_equal) {
      return Invalid("tensors '", alias, "' and '", name,
                     "' differ, but the model ties them; untie them, or choose another file");
    }
  }
  return absl::OkStatus();
}

bool Wants(const MatchOptions& options, int variable) {
  return !options.wants || options.wants(variable);
}

bool IsDrawn(const MatchOptions& options, const Variable& variable) {
  return std::ranges::count(options.drawn, variable.name) > 0;
}

absl::Status CheckNames(const Model& model, TensorSources stored, const MatchOptions& options) {
  Strings missing;
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    const Variable& variable = model.variables[i];
    // As in PyTorch, a file may lack batch norm's counter.
    const bool is_counter = !IsFloating(variable.spec.dtype);
    if (stored.erase(variable.name) == 0 && !is_counter && Wants(options, i) &&
        !IsDrawn(options, variable))
      missing.push_back(variable.name);
  }
  Strings extra;
  for (const auto& [name, source] : stored) extra.push_back(name);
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

}  // namespace

absl::StatusOr<TensorSource> MatchTensor(const Variable& variable, TensorSource stored,
                                         const MatchOptions& options) {
  if (stored.spec.shape != variable.spec.shape ||
      IsFloating(stored.spec.dtype) != IsFloating(variable.spec.dtype)) {
    return Invalid("tensor '", variable.name, "' is ", FormatSpec(stored.spec),
                   " but the model's is ", FormatSpec(variable.spec), "; ",
                   options.advice.empty() ? "change the layer to match, or choose another file"
                                          : options.advice);
  }
  if (!IsFloating(variable.spec.dtype)) return Converted(std::move(stored), variable.spec.dtype);
  const DType dtype = stored.spec.dtype == DType::kBF16 ? DType::kBF16 : DType::kF32;
  const absl::Status not_finite =
      At(options.origin,
         Invalid("tensor '", variable.name, "' holds NaN or infinity; choose another file"));
  return Watched(Converted(std::move(stored), dtype), [=](Range, std::string_view bytes) {
    return AreAllFinite(bytes, dtype) ? absl::OkStatus() : not_finite;
  });
}

ArenaSource SourceOfArena(std::span<const char> arena) {
  return [arena](size_t offset, size_t bytes, std::string&) {
    return std::string_view(arena.data() + offset, bytes);
  };
}

TensorSource TensorAt(ArenaSource arena, size_t offset, const TensorSpec& spec) {
  return {spec, [arena = std::move(arena), offset, size = SizeOf(spec.dtype)](Range elements,
                                                                              std::string& buffer) {
            return arena(offset + elements.begin * size, elements.size() * size, buffer);
          }};
}

TensorSources DrawWeights(const Model& model, uint64_t seed) {
  TensorSources weights;
  for (const Variable& variable : model.variables) weights[variable.name] = Drawn(variable, seed);
  return weights;
}

absl::StatusOr<TensorSources> MatchWeights(const Model& model, TensorSources stored,
                                           const MatchOptions& options) {
  LS_TRY(At(options.origin, MergeAliases(model, stored)));
  LS_TRY(At(options.origin, CheckNames(model, stored, options)));
  TensorSources weights;
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    if (!Wants(options, i)) continue;
    const Variable& variable = model.variables[i];
    TensorSource& source = weights[variable.name];
    if (IsDrawn(options, variable)) {
      source = Drawn(variable, options.seed);
    } else if (stored.contains(variable.name)) {
      LS_TRY_ASSIGN(
          source,
          At(options.origin, MatchTensor(variable, std::move(stored.at(variable.name)), options)));
    } else {
      source = Drawn({.spec = variable.spec}, 0);  // A counter starts at zero.
    }
  }
  return weights;
}

absl::Status ReadInto(const TensorSource& source, size_t offset, ArenaSink sink) {
  return ForEachPiece(source, [&](Range elements, std::string_view bytes) {
    return sink(offset + elements.begin * SizeOf(source.spec.dtype), bytes);
  });
}

absl::Status ReadWeights(const Model& model, const StateLayout& layout,
                         const TensorSources& weights, int port, ArenaSink sink) {
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    if (layout.Weight(i).port != port) continue;
    LS_TRY(ReadInto(Converted(weights.at(model.variables[i].name), layout.TypeOf(i)),
                    layout.Weight(i).offset, sink));
  }
  return absl::OkStatus();
}

absl::Status ReadAverage(const Model& model, const StateLayout& layout,
                         const TensorSources& weights, ArenaSink sink) {
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    if (!layout.IsAveraged(i)) continue;
    LS_TRY(ReadInto(Converted(weights.at(model.variables[i].name), layout.TypeOf(i)),
                    layout.ResultWeight(i).offset, sink));
  }
  return absl::OkStatus();
}

TensorSources NameWeights(const Model& model, const StateLayout& layout, const ArenaSource& arena) {
  TensorSources tensors;
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    if (layout.IsFrozen(i)) continue;
    const Variable& variable = model.variables[i];
    tensors[variable.name] =
        Watched(TensorAt(arena, layout.ResultWeight(i).offset, variable.spec),
                [&variable](Range, std::string_view bytes) {
                  if (variable.spec.dtype != DType::kF32 || AreAllFinite(bytes, DType::kF32))
                    return absl::OkStatus();
                  return NonFinite("tensor '", variable.name, "' holds NaN or infinity");
                });
  }
  return tensors;
}

}  // namespace lockstep
