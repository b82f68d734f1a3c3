#include "core/train/model.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/base/text.h"
#include "core/graph/autodiff.h"
#include "core/train/layer.h"
#include "core/train/patterns.h"

namespace lockstep {
namespace {

constexpr std::string_view kBatchName = "input";

class ModelBuilder {
 public:
  ModelBuilder(const Registry& registry, const Job& job, Mode mode)
      : job_(job), mode_(mode), model_{.graph = Graph(registry)} {}

  absl::StatusOr<Model> Build(const Dataset& data, int64_t micro_batch_size) && {
    LS_TRY(AddBatch(Batched(micro_batch_size, SampleOf(data.inputs->shape()))));
    for (LayerSpec spec : job_.model.layers) {
      if (spec.name.empty()) spec.name = absl::StrCat(model_.layers.size());
      LS_TRY(At(spec.origin, At(Describe(spec.name, spec.type), AddLayer(spec))));
    }
    LS_TRY(CheckAllLayersAreUsed());
    Strings names;
    for (const Variable& variable : model_.variables) names.push_back(variable.name);
    LS_TRY(CheckAllMatch(job_.model.freeze, "freeze", names));
    LS_TRY(At(job_.loss.origin, AddLoss(*data.targets)));
    return std::move(model_);
  }

 private:
  static std::string Describe(const std::string& name, const std::string& type) {
    return absl::StrCat("layer '", name, "' (", type, ")");
  }

  Graph& graph() { return model_.graph; }

  absl::Status AddBatch(Shape shape) {
    LS_TRY(CheckShape(shape));
    for (const LayerSpec& spec : job_.model.layers) {
      LS_TRY_ASSIGN(const auto* def, At(spec.origin, graph().registry().Find<LayerDef>(spec.type)));
      if (def->takes == LayerDef::Takes::kIds) model_.input_rule.dtype = DType::kI32;
    }
    model_.draw_position = graph().Input({DType::kI64, {3}});
    model_.inputs = graph().Input({model_.input_rule.dtype, std::move(shape)});
    outputs_[previous_] = {model_.inputs};
    return absl::OkStatus();
  }

  absl::StatusOr<Activation> TakeInput(const std::string& name, LayerDef::Takes takes) {
    if (!outputs_.contains(name)) {
      Strings known;
      for (const auto& [earlier, output] : outputs_) known.push_back(earlier);
      return Invalid("its input '", name, "' is not an earlier layer; ", Suggest(name, known));
    }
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
    const LayerDef& def = **graph().registry().Find<LayerDef>(spec.type);
    if (outputs_.contains(spec.name)) {
      return Invalid("the name is taken by ",
                     spec.name == kBatchName ? "the batch" : "an earlier layer",
                     "; choose another");
    }
    LS_TRY_ASSIGN(spec.attrs, CompleteAttrs(def.params, spec.attrs));
    if (spec.inputs.empty()) spec.inputs = {previous_};
    if (def.joins_inputs != (spec.inputs.size() > 1)) {
      return Invalid(def.joins_inputs ? "it needs two or more inputs; name them as inputs: [a, b]"
                                      : "it takes one input; join several with add or concat");
    }
    std::vector<Activation> inputs;
    for (const std::string& name : spec.inputs) {
      LS_TRY_ASSIGN(inputs.emplace_back(), TakeInput(name, def.takes));
    }
    const size_t first_variable = model_.variables.size();
    LayerContext context(model_, spec, std::move(inputs), job_.model.freeze, mode_);
    LS_TRY_ASSIGN(const Activation output, def.build(context));

    LayerSummary summary = {spec.name, spec.type, SampleOf(VisibleShape(graph(), output))};
    for (const Variable& variable : std::span(model_.variables).subspan(first_variable)) {
      if (variable.is_parameter) summary.parameters += variable.spec.elements();
    }
    model_.layers.push_back(std::move(summary));
    outputs_[previous_ = spec.name] = output;
    return absl::OkStatus();
  }

  // A layer that leads nowhere would never be trained, which is surely a slip in `inputs`.
  absl::Status CheckAllLayersAreUsed() const {
    for (size_t i = 0; i + 1 < model_.layers.size(); ++i) {
      const LayerSummary& layer = model_.layers[i];
      if (used_.contains(layer.name)) continue;
      return At(
          job_.model.layers[i].origin,
          Invalid(Describe(layer.name, layer.type),
                  ": nothing uses its output; list it in a later layer's inputs, or remove it"));
    }
    return absl::OkStatus();
  }

  absl::Status AddLoss(const Column& targets) {
    LS_TRY_ASSIGN(const LossDef* def, graph().registry().Find<LossDef>(job_.loss.type));
    LS_TRY_ASSIGN(const Attrs attrs, CompleteAttrs(def->params, job_.loss.attrs));
    LS_TRY_ASSIGN(
        const LossNodes loss,
        At(job_.loss.type, def->build(graph(), attrs, outputs_[previous_], targets, mode_)));
    model_.targets = loss.targets;
    model_.totals = loss.totals;
    model_.target_rule = loss.target_rule;
    model_.task = loss.task;
    return mode_ == Mode::kTraining ? AddGradients(loss) : absl::OkStatus();
  }

  absl::Status AddGradients(const LossNodes& loss) {
    std::vector<Variable*> trained;
    std::vector<ValueId> values;
    for (Variable& variable : model_.variables) {
      if (!variable.is_parameter || variable.frozen) continue;
      trained.push_back(&variable);
      values.push_back(variable.value);
    }
    LS_TRY_ASSIGN(const auto gradients,
                  Differentiate(graph(), loss.prediction, *loss.gradient, values));
    for (size_t i = 0; i < trained.size(); ++i) trained[i]->gradient = gradients[i];
    return absl::OkStatus();
  }

  const Job& job_;
  Mode mode_;
  Model model_;
  std::map<std::string, Activation> outputs_;
  std::set<std::string> used_;
  std::string previous_{kBatchName};
};

}  // namespace

absl::StatusOr<Model> BuildModel(const Registry& registry, const Job& job, const Dataset& data,
                                 int64_t micro_batch_size, Mode mode) {
  return ModelBuilder(registry, job, mode).Build(data, micro_batch_size);
}

}  // namespace lockstep
