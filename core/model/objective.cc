#include "core/model/objective.h"

#include "core/graph/autodiff.h"
#include "core/model/layer.h"

namespace lockstep {
namespace {

class ObjectiveBuilder {
 public:
  ObjectiveBuilder(Model& model, Mode mode) : model_(model), mode_(mode) {}

  absl::Status AddLoss(const Component& component, const Column& targets) {
    LS_TRY_ASSIGN(const LossDef* def, graph().registry().Find<LossDef>(component.type));
    LS_TRY_ASSIGN(const Attrs attrs, CompleteAttrs(def->params, component.attrs));
    LS_TRY_ASSIGN(const LossNodes loss,
                  At(component.type, def->build(graph(), attrs, output(), targets, mode_)));
    const DType target_type = loss.target_rule.dtype == DType::kI32 ? DType::kI32 : DType::kF32;
    LS_TRY(CheckType(graph(), loss.targets, target_type, component.type + ": its targets"));
    LS_TRY(CheckType(graph(), loss.totals, DType::kF64, component.type + ": its totals"));
    model_.targets = loss.targets;
    model_.totals = loss.totals;
    model_.target_rule = loss.target_rule;
    model_.task = loss.task;
    model_.takes_logits = loss.takes_logits;
    model_.class_axis = loss.class_axis;
    if (loss.task != Task::kOther) {
      LS_TRY(loss.target_rule.dtype == DType::kI32 ? TallyClasses(loss)
                                                   : TallyColumns(loss, targets));
    }
    return mode_ == Mode::kTraining ? AddGradients(loss) : absl::OkStatus();
  }

 private:
  Graph& graph() { return model_.graph; }
  Activation output() const { return {model_.output, model_.output_is_channels_last}; }

  // A language model gets no tallies: they would take another pass over its largest array, to say
  // that it never predicts most of its vocabulary.
  absl::Status TallyClasses(const LossNodes& loss) {
    const Shape output = VisibleShape(graph(), this->output());
    const int64_t classes = loss.class_axis == 1 ? output[1] : output.back();
    const int64_t positions = graph().spec(loss.targets).elements() / output.front();
    const bool predicts_tokens = model_.input_rule.dtype == DType::kI32 && positions > 1 &&
                                 model_.input_rule.max == static_cast<double>(classes - 1);
    if (loss.task != Task::kClassification || predicts_tokens || classes < 2 ||
        NumElements(SampleOf(output)) != positions * classes) {
      return absl::OkStatus();
    }
    const auto ignored = static_cast<int64_t>(loss.target_rule.exception.value_or(-1));
    return AddTallies(loss, &TallyOps::classes, classes, {output.front(), positions, classes},
                      {output.front(), positions}, {{"ignore_index", ignored}});
  }

  // A plugin's loss gets no tallies if its outputs are not one value or logit for each target.
  absl::Status TallyColumns(const LossNodes& loss, const Column& targets) {
    const TensorSpec output = graph().spec(model_.output);
    if ((loss.task == Task::kClassification && !loss.takes_logits) ||
        output.elements() != graph().spec(loss.targets).elements()) {
      return absl::OkStatus();
    }
    // Masks lack the output's one channel.
    const bool are_masks =
        SampleOf(VisibleShape(graph(), this->output())) == Batched(1, SampleOf(targets.shape()));
    const int64_t columns = are_masks ? 1 : targets.channels();
    const int64_t samples = output.shape.front();
    const Shape shape = {samples, columns, output.elements() / samples / columns};
    return AddTallies(loss, &TallyOps::columns, columns, shape, shape, {});
  }

  absl::Status AddTallies(const LossNodes& loss, std::string TallyOps::* op, int64_t count,
                          const Shape& output_shape, const Shape& target_shape, Attrs attrs) {
    model_.num_tallies = count;
    if (mode_ == Mode::kTraining) return absl::OkStatus();
    LS_TRY_ASSIGN(const TallyOps* ops, graph().registry().Find<TallyOps>(TallyOps::kName));
    const bool is_reordered = model_.output_is_channels_last || loss.class_axis == 1;
    model_.scores = graph().View(is_reordered ? loss.prediction : model_.output, output_shape);
    LS_TRY_ASSIGN(
        model_.tallies,
        graph().Apply(ops->*op, {*model_.scores, graph().View(loss.targets, target_shape)},
                      std::move(attrs)));
    return absl::OkStatus();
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
    for (size_t i = 0; i < trained.size(); ++i) {
      trained[i]->gradient = gradients[i];
      if (!gradients[i]) continue;
      LS_TRY(CheckType(graph(), *gradients[i], DType::kF32, "the gradient of " + trained[i]->name));
    }
    return absl::OkStatus();
  }

  Model& model_;
  Mode mode_;
};

}  // namespace

absl::Status AddObjective(Model& model, const ModelSpec& /*spec*/, const Component& loss,
                          const ModelData& data, Mode mode) {
  return ObjectiveBuilder(model, mode).AddLoss(loss, data.targets);
}

absl::Status CheckType(const Graph& graph, ValueId value, DType needed, std::string_view what) {
  const DType dtype = graph.spec(value).dtype;
  if (dtype == needed) return absl::OkStatus();
  return Invalid(what, " must be ", DTypeName(needed), ", not ", DTypeName(dtype));
}

}  // namespace lockstep
