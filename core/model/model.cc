#include "core/model/model.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/base/text.h"
#include "core/model/blocks.h"
#include "core/model/imported_model.h"
#include "core/model/layer.h"
#include "core/model/model_family.h"
#include "core/model/model_spec.h"
#include "core/model/objective.h"

namespace lockstep {
namespace {

// `inputs` are the limits of the layer's inputs.
OutputLimits LimitsAfter(const LayerSpec& spec, const LayerDef& def, const LayerContext& context,
                         const std::vector<OutputLimits>& inputs) {
  const std::string layer =
      absl::StrCat(spec.origin, spec.origin.empty() ? "" : ": ", DescribeLayer(spec));
  OutputLimits limits = def.keeps_range ? inputs.front() : OutputLimits{def.range, layer};
  limits.ignores_input = inputs.front().ignores_input;
  for (const OutputLimits& input : inputs) {
    if (input.ignores_input.empty()) limits.ignores_input.clear();
    if (!def.keeps_range) continue;
    limits.range = {std::min(limits.range.min, input.range.min),
                    std::max(limits.range.max, input.range.max)};
  }
  if (std::isinf(limits.range.min) && std::isinf(limits.range.max)) limits.bounded_by.clear();
  if (!context.ignores_input().empty()) {
    limits.ignores_input =
        absl::StrCat(layer, " makes the model ignore its input: ", context.ignores_input());
  }
  return limits;
}

// PEFT passes over a target that names nothing, and so a mistyped one.
absl::Status CheckTargetsMatch(const LoraSpec& lora, const Strings& modules) {
  std::set<std::string> short_names;
  for (const std::string& module : modules)
    short_names.insert(module.substr(module.rfind('.') + 1));
  if (modules.empty()) return Invalid("LoRA adapts linear layers, and the model has none");
  for (const std::string& target : lora.target_modules) {
    const LoraSpec one = {.target_modules = {target}};
    if (std::ranges::any_of(modules, [&](const std::string& m) { return one.Targets(m); }))
      continue;
    return Invalid("target_modules has '", target,
                   "', which is none of the model's linear layers; ",
                   Suggest(target, Strings(short_names.begin(), short_names.end())));
  }
  return absl::OkStatus();
}

class ModelBuilder {
 public:
  ModelBuilder(const Registry& registry, const ModelSpec& spec, Mode mode,
               const TensorShapes* trained = nullptr)
      : spec_(spec),
        shared_{spec.freeze, spec.lora, mode, trained},
        model_{.graph = Graph(registry)} {}

  void SpanRanks() { model_.spans_ranks = true; }

  // `data` is null for a model that is built without any.
  absl::Status AddForward(Shape inputs, const ModelData* data) {
    if (spec_.graph_file) {
      LS_TRY(At(spec_.origin, AddImportedModel(model_, *spec_.graph_file, shared_, inputs, data)));
    } else if (data != nullptr) {
      LS_TRY(AddLayers(std::move(inputs), data->classes, data->fields));
      LS_TRY(CheckFieldsAreUsed(*data));
    } else {
      LS_TRY(AddLayers(std::move(inputs), 0, {}));
    }
    Strings names;
    for (const Variable& variable : model_.variables) names.push_back(variable.name);
    if (spec_.graph_file) {
      for (const auto& [alias, name] : model_.aliases) names.push_back(alias);
    }
    return CheckAllMatch(spec_.freeze, "freeze", names);
  }

  absl::Status AddLoss(const Component& loss, const ModelData& data) {
    LS_TRY(AddObjective(model_, spec_, loss, data, shared_.mode));
    // A language model's classes are its tokens, so a bad target has the cause of a bad input.
    if (family_ != nullptr && !family_->token_tables.empty() &&
        model_.target_rule.dtype == DType::kI32) {
      model_.target_rule.explanation = model_.input_rule.explanation;
    }
    return absl::OkStatus();
  }

  Model Finish() && { return std::move(model_); }

 private:
  Graph& graph() { return model_.graph; }

  // `classes` is the number that the data names, or 0.
  absl::Status AddLayers(Shape inputs, int64_t classes, std::span<const Field> fields) {
    LS_TRY(spec_.family.empty() ? ListLayers() : At(spec_.origin, ListFamilyLayers(classes)));
    ChooseLoraTargets();
    LS_TRY(AddBatch(std::move(inputs), fields));
    for (LayerSpec& spec : layers_) {
      LS_TRY(At(spec.origin, At(DescribeLayer(spec), AddLayer(spec))));
    }
    LS_TRY(CheckAllLayersAreUsed());
    if (const std::optional<LoraSpec>& lora = shared_.lora)
      LS_TRY(At(lora->origin, CheckTargetsMatch(*lora, model_.linear_modules)));
    if (family_ != nullptr) LS_TRY(At(spec_.origin, family_->finish(config_, model_)));
    model_.output = outputs_[previous_].value;
    model_.output_is_channels_last = outputs_[previous_].channels_last;
    model_.output_limits = limits_[previous_];
    return absl::OkStatus();
  }

  // Layers take one of the inputs that the data names. Without attention, they need no mask.
  absl::Status CheckFieldsAreUsed(const ModelData& data) {
    const bool attends = std::ranges::count(graph().nodes(), "attention", &Node::op) > 0;
    for (const Field& field : data.fields) {
      if (data.input_name.empty() || (field.name == kAttentionMask && !attends)) continue;
      return Invalid(field.column->source(), ": the model would ignore the input '", field.name,
                     "'; leave it out, or import a model that takes it with lockstep.from_torch");
    }
    return absl::OkStatus();
  }

  absl::Status ListLayers() {
    LS_TRY_ASSIGN(layers_, UnrollBlocks(graph().registry(), spec_.layers));
    return absl::OkStatus();
  }

  absl::Status ListFamilyLayers(int64_t classes) {
    LS_TRY_ASSIGN(family_, graph().registry().Find<FamilyDef>(spec_.family));
    LS_TRY_ASSIGN(config_, CompleteAttrs(family_->params, spec_.config));
    if (shared_.trained != nullptr) classes = family_->CountClasses(*shared_.trained).value_or(0);
    if (!family_->head.empty() && !config_.Has(FamilyDef::kClasses) && classes > 0) {
      config_.Set(FamilyDef::kClasses, classes);
    }
    LS_TRY_ASSIGN(layers_, family_->layers(config_));
    for (LayerSpec& layer : layers_) layer.origin = spec_.origin;
    return absl::OkStatus();
  }

  void ChooseLoraTargets() {
    if (!shared_.lora) return;
    Strings& targets = shared_.lora->target_modules;
    if (targets.empty() && family_ != nullptr) targets = family_->lora_targets;
    if (targets.empty()) targets = {std::string(LoraSpec::kAllLinear)};
  }

  absl::StatusOr<const LayerDef*> FindLayer(const std::string& type) {
    if (family_ != nullptr && family_->own_layers.contains(type)) {
      return &family_->own_layers.at(type);
    }
    return graph().registry().Find<LayerDef>(type);
  }

  absl::Status AddBatch(Shape shape, std::span<const Field> fields) {
    LS_TRY(CheckShape(shape));
    for (const LayerSpec& spec : layers_) {
      LS_TRY_ASSIGN(const LayerDef* def, At(spec.origin, FindLayer(spec.type)));
      if (def->takes == LayerDef::Takes::kIds) model_.input_rule.dtype = DType::kI32;
    }
    model_.draw_position = graph().Input({DType::kI64, {3}});
    for (const Field& field : fields) {
      const TensorSpec spec = {field.dtype,
                               Batched(shape.front(), SampleOf(field.column->shape()))};
      model_.fields.push_back({field.name, graph().Input(spec)});
    }
    model_.inputs = graph().Input({model_.input_rule.dtype, std::move(shape)});
    outputs_[previous_] = {model_.inputs};
    return absl::OkStatus();
  }

  absl::StatusOr<Activation> TakeInput(const std::string& name, LayerDef::Takes takes) {
    const bool is_ids = graph().spec(outputs_[name].value).dtype == DType::kI32;
    if (takes == LayerDef::Takes::kIds && !is_ids) {
      return Invalid("it needs the batch's ids, not the output of '", name,
                     "'; give it inputs: [input]");
    }
    if (takes == LayerDef::Takes::kNumbers && is_ids) {
      return Invalid("it needs numbers, but '", name, "' holds ids; put the embedding before it");
    }
    used_.insert(name);
    return outputs_[name];
  }

  absl::Status AddLayer(LayerSpec& spec) {
    const LayerDef& def = **FindLayer(spec.type);
    // A family's layers do not pass through UnrollBlocks, and a full name from a block may clash
    // with a name outside it.
    LS_TRY(CheckLayerNames(spec.name, spec.inputs, outputs_, /*is_in_block=*/false));
    LS_TRY_ASSIGN(spec.attrs, CompleteAttrs(def.params, spec.attrs));
    if (spec.inputs.empty()) spec.inputs = {previous_};
    if (def.joins_inputs != (spec.inputs.size() > 1)) {
      return Invalid(def.joins_inputs ? "it needs two or more inputs; name them as inputs: [a, b]"
                                      : "it takes one input; join several with add or concat");
    }
    std::vector<Activation> inputs;
    std::vector<OutputLimits> input_limits;
    for (const std::string& name : spec.inputs) {
      input_limits.push_back(limits_[name]);
      LS_TRY_ASSIGN(inputs.emplace_back(), TakeInput(name, def.takes));
    }
    const size_t first_variable = model_.variables.size();
    const size_t first_update = model_.updates.size();
    LayerContext context(model_, spec, std::move(inputs), shared_);
    LS_TRY_ASSIGN(const Activation output, def.build(context));
    for (const StateUpdate& update : std::span(model_.updates).subspan(first_update))
      LS_TRY(CheckType(graph(), update.statistics, DType::kF64, "the statistics of its update"));
    limits_[spec.name] = LimitsAfter(spec, def, context, input_limits);

    LayerSummary summary = {spec.name, spec.type, SampleOf(VisibleShape(graph(), output))};
    for (const Variable& variable : std::span(model_.variables).subspan(first_variable)) {
      if (variable.is_parameter) summary.parameters += variable.spec.elements();
    }
    model_.layers.push_back(std::move(summary));
    outputs_[previous_ = spec.name] = output;
    return absl::OkStatus();
  }

  // A layer whose output is unused would never be trained, which must be a mistake in `inputs`.
  absl::Status CheckAllLayersAreUsed() const {
    for (const LayerSpec& layer : layers_) {
      if (layer.name == previous_ || used_.contains(layer.name)) continue;
      return At(
          layer.origin,
          Invalid(DescribeLayer(layer),
                  ": nothing uses its output; list it in a later layer's inputs, or remove it"));
    }
    return absl::OkStatus();
  }

  const ModelSpec& spec_;
  LayerContext::Shared shared_;
  const FamilyDef* family_ = nullptr;
  Attrs config_;
  std::vector<LayerSpec> layers_;
  Model model_;
  std::map<std::string, Activation> outputs_;
  std::map<std::string, OutputLimits> limits_;
  std::set<std::string> used_;
  std::string previous_{kBatchName};
};

}  // namespace

absl::StatusOr<Model> BuildModel(const Registry& registry, const ModelSpec& spec,
                                 const Component& loss, const ModelData& data,
                                 int64_t micro_batch_size, Mode mode, bool spans_ranks) {
  ModelBuilder builder(registry, spec, mode);
  if (spans_ranks) builder.SpanRanks();
  LS_TRY(builder.AddForward(Batched(micro_batch_size, SampleOf(data.inputs.shape())), &data));
  LS_TRY(At(loss.origin, builder.AddLoss(loss, data)));
  return std::move(builder).Finish();
}

absl::StatusOr<Model> BuildForward(const Registry& registry, const ModelSpec& spec, Shape inputs,
                                   const TensorShapes& trained, Mode mode) {
  ModelBuilder builder(registry, spec, mode, &trained);
  LS_TRY(builder.AddForward(std::move(inputs), nullptr));
  return std::move(builder).Finish();
}

}  // namespace lockstep
