#include "core/model/layer.h"

#include <algorithm>
#include <cmath>

#include "core/base/text.h"
#include "core/model/model_spec.h"

namespace lockstep {

Shape VisibleShape(const Graph& graph, Activation activation) {
  Shape shape = graph.spec(activation.value).shape;
  if (activation.channels_last) std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return shape;
}

absl::StatusOr<ValueId> LayerContext::AddParameter(std::string_view suffix, Shape shape,
                                                   Initializer init) {
  return AddVariable({TensorName(suffix), {DType::kF32, std::move(shape)}, init});
}

absl::StatusOr<ValueId> LayerContext::AddState(std::string_view suffix, TensorSpec spec,
                                               double initial_value) {
  // Initializing and loading weights treat every type but int64 as float32.
  if (spec.dtype != DType::kF32 && spec.dtype != DType::kI64) {
    return Invalid("its state '", TensorName(suffix), "' is ", DTypeName(spec.dtype),
                   ", but a layer's state must be float32 or int64");
  }
  return AddVariable(
      {TensorName(suffix), std::move(spec), {.scale = initial_value}, /*is_parameter=*/false});
}

bool LayerContext::IsFrozen(std::string_view suffix) const {
  return shared_.lora || Matches(shared_.freeze, TensorName(suffix));
}

// Inside a repeated block, `owner` is looked up in the innermost block first, and then outwards.
absl::StatusOr<ValueId> LayerContext::ShareParameter(std::string_view suffix, const Shape& shape,
                                                     const std::string& owner) {
  const std::string wanted = absl::StrCat(owner, ".", suffix);
  for (std::string scope = name(); !scope.empty();) {
    scope.pop_back();
    scope.resize(scope.rfind('.') + 1);
    std::string full = scope + wanted;
    if (model_.aliases.contains(full)) full = model_.aliases[full];
    const auto found = std::ranges::find(model_.variables, full, &Variable::name);
    if (found == model_.variables.end()) continue;
    if (found->spec.shape != shape) {
      return Invalid("it needs a ", suffix, " of ", FormatShape(shape), ", but '", full, "' is ",
                     FormatShape(found->spec.shape), "; make the sizes agree");
    }
    model_.aliases[TensorName(suffix)] = full;
    return found->value;
  }
  Strings earlier;
  earlier.reserve(model_.layers.size());
  for (const LayerSummary& layer : model_.layers) {
    if (layer.parameters > 0) earlier.push_back(layer.name);
  }
  return Invalid("'", owner, "' is not an earlier layer with a ", suffix, "; ",
                 earlier.empty() ? "there is none" : Suggest(owner, earlier));
}

std::optional<Shape> LayerContext::TrainedShape(std::string_view suffix) const {
  const TensorShapes* trained = shared_.trained;
  if (trained == nullptr || !trained->contains(TensorName(suffix))) return std::nullopt;
  return trained->at(TensorName(suffix));
}

std::optional<ValueId> LayerContext::FindField(std::string_view name) const {
  const auto found = std::ranges::find(model_.fields, name, &FieldInput::name);
  return found == model_.fields.end() ? std::nullopt : std::optional(found->value);
}

// As in PEFT, A starts like a linear layer's weight and B at zero, so the model is at first
// unchanged.
absl::StatusOr<std::optional<LayerContext::Adapter>> LayerContext::AddLinearModule(
    std::string_view prefix, int64_t in, int64_t out) {
  std::string module = TensorName(prefix);
  module.pop_back();
  model_.linear_modules.push_back(module);
  if (!shared_.lora || !shared_.lora->Targets(module)) return std::nullopt;
  model_.adapted.push_back(module);
  const auto add = [&](std::string_view suffix, Shape shape, Initializer init) {
    return AddVariable({.name = absl::StrCat(module, suffix),
                        .spec = {DType::kF32, std::move(shape)},
                        .initializer = init,
                        .is_adapter = true});
  };
  const int64_t r = shared_.lora->r;
  const Initializer uniform = {Initializer::Kind::kUniform, 1 / std::sqrt(static_cast<double>(in))};
  LS_TRY_ASSIGN(const ValueId a, add(LoraSpec::kA, {r, in}, uniform));
  LS_TRY_ASSIGN(const ValueId b, add(LoraSpec::kB, {out, r}, {}));
  return Adapter{module, a, b, &*shared_.lora};
}

void LayerContext::UpdateEachStep(std::string op, Attrs attrs, ValueId statistics,
                                  const std::vector<ValueId>& state) {
  StateUpdate update = {std::move(op), std::move(attrs), statistics};
  for (const ValueId value : state) {
    const auto found = std::ranges::find(model_.variables, value, &Variable::value);
    CHECK(found != model_.variables.end());
    update.variables.push_back(static_cast<int>(found - model_.variables.begin()));
  }
  model_.updates.push_back(std::move(update));
}

void LayerContext::LimitIds(int64_t count, std::string explanation) {
  if (count - 1 >= model_.input_rule.max) return;
  model_.input_rule = {.dtype = DType::kI32,
                       .min = 0,
                       .max = static_cast<double>(count - 1),
                       .explanation = std::move(explanation)};
}

void LayerContext::LimitPositions(int64_t count) {
  model_.max_positions = std::min(count, model_.max_positions.value_or(count));
}

void LayerContext::MixSamples(bool needs_several) {
  model_.mixes_samples = name();
  if (needs_several) model_.needs_several_samples = name();
}

void LayerContext::Note(std::string note) {
  if (std::ranges::count(model_.notes, note) == 0) model_.notes.push_back(std::move(note));
}

std::string LayerContext::TensorName(std::string_view suffix) const {
  return absl::StrCat(name(), ".", suffix);
}

absl::StatusOr<ValueId> LayerContext::AddVariable(Variable variable) {
  LS_TRY(CheckShape(variable.spec.shape));
  variable.frozen =
      (shared_.lora && !variable.is_adapter) || Matches(shared_.freeze, variable.name);
  variable.value = graph().Input(variable.spec);
  model_.variables.push_back(std::move(variable));
  return model_.variables.back().value;
}

}  // namespace lockstep
