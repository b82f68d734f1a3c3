// The losses, and the rules that their targets must meet.

#include <algorithm>

#include "ops/layers/layer_helpers.h"
#include "ops/layers/layout.h"

namespace lockstep {
namespace {

// Returns whether the shapes are equal, ignoring a last axis of size 1 on one of them.
bool SameSamples(const Shape& a, const Shape& b) {
  const auto with_column = [](Shape shape) {
    shape.push_back(1);
    return shape;
  };
  return a == b || with_column(a) == b || a == with_column(b);
}

absl::Status Mismatch(const Shape& output, const Shape& needed, const Column& targets,
                      std::string_view advice) {
  return Invalid("the model's output ", FormatSampleShape(output), " needs targets ",
                 FormatSampleShape(needed), ", but ", targets.source(), " is ",
                 FormatShape(targets.shape()), "; ", advice);
}

// Completes `nodes`, whose `prediction` has the shape in which the op takes it.
absl::StatusOr<LossNodes> AddLoss(Graph& graph, std::string_view op, const Attrs& attrs, Mode mode,
                                  LossNodes nodes) {
  const Shape shape = graph.spec(nodes.prediction).shape;
  nodes.targets = graph.Input({nodes.target_rule.dtype, {shape[0], shape[1]}});
  LS_TRY_ASSIGN(const auto outputs, graph.AddNode(op, {nodes.prediction, nodes.targets},
                                                  attrs.With("gradient", mode == Mode::kTraining)));
  nodes.totals = outputs.back();
  nodes.takes_logits = nodes.task == Task::kClassification;
  if (mode == Mode::kTraining) nodes.gradient = outputs.front();
  return nodes;
}

// `output` is the shape of one sample, which has at least one axis.
Shape PositionsOf(const Shape& output, int64_t class_axis) {
  return class_axis == 1 ? Shape(output.begin() + 1, output.end())
                         : Shape(output.begin(), output.end() - 1);
}

// Without the setting, the classes are last unless only PyTorch's order fits the targets.
absl::StatusOr<int64_t> ChooseClassAxis(const Attrs& attrs, const Shape& output,
                                        const Column& targets) {
  const Shape given = SampleOf(targets.shape());
  const bool is_set = attrs.Has("class_axis");
  int64_t axis = is_set ? attrs.GetInt("class_axis") : -1;
  if (axis == 0) return Invalid("class_axis must be 1 or -1, as axis 0 is the batch");
  if (!is_set && !SameSamples(PositionsOf(output, -1), given) && output.front() > 1 &&
      PositionsOf(output, 1) == given) {
    axis = 1;
  }
  if (SameSamples(PositionsOf(output, axis), given)) return output.size() == 1 ? -1 : axis;
  std::string advice = "classes are the last axis or axis 1, so is a flatten missing?";
  if (is_set) advice = "change class_axis, or the targets";
  if (given == output) advice = "store class numbers rather than one-hot rows";
  return Mismatch(output, PositionsOf(output, axis), targets, advice);
}

absl::Status CheckClassWeights(const Attrs& attrs) {
  if (!attrs.Has("weight")) return absl::OkStatus();
  const auto* weights = std::get_if<Floats>(&attrs.Get("weight"));
  if (weights == nullptr) return Invalid("only a job's plan can work out balanced weights");
  if (std::ranges::max(*weights) > 0) return absl::OkStatus();
  return Invalid("every class has the weight 0, so nothing would be learned");
}

absl::StatusOr<LossNodes> BuildCrossEntropy(Graph& graph, const Attrs& attrs, Activation output,
                                            const Column& targets, Mode mode) {
  const Shape shape = VisibleShape(graph, output);
  const Shape sample = shape.size() > 1 ? SampleOf(shape) : Shape{1};
  LS_TRY_ASSIGN(const int64_t axis, ChooseClassAxis(attrs, sample, targets));
  const int64_t classes = axis == 1 ? sample.front() : sample.back();
  if (classes < 2) {
    return Invalid("the model has one output; give it one per class, or use bce_with_logits");
  }
  LS_TRY(CheckClassWeights(attrs));
  const ValueRule rule = {.dtype = DType::kI32,
                          .min = 0,
                          .max = static_cast<double>(classes - 1),
                          .exception = static_cast<double>(attrs.GetInt("ignore_index")),
                          .explanation = absl::StrCat(
                              "the model has ", classes, " classes, numbered 0 to ", classes - 1,
                              "; number the labels so, give the last layer more outputs, or use "
                              "mse to predict a number")};
  LS_TRY_ASSIGN(const ValueId logits,
                axis == 1 ? ToChannelsLast(graph, output) : ToVisibleOrder(graph, output));
  return AddLoss(
      graph, "cross_entropy", attrs, mode,
      {.prediction = graph.View(logits, {shape[0], NumElements(sample) / classes, classes}),
       .target_rule = rule,
       .task = Task::kClassification,
       .class_axis = axis});
}

// Gives the number of neighbouring elements of a sample that share each of `count` weights. They go
// along the last axis, as in PyTorch, or along an image's channels.
absl::StatusOr<int64_t> RunOfPositiveWeights(int64_t count, const Shape& sample) {
  if (count == 1) return 1;
  const bool fits_last = !sample.empty() && sample.back() == count;
  const bool fits_first = sample.size() > 1 && sample.front() == count;
  if (fits_first && fits_last) {
    return Invalid("pos_weight could go along either axis of size ", count,
                   " in the model's output ", FormatSampleShape(sample), "; give one number");
  }
  if (fits_first || fits_last) return fits_last ? 1 : NumElements(sample) / count;
  return Invalid("pos_weight has ", count, " numbers, but the model's output is ",
                 FormatSampleShape(sample), "; give one number, or one for each label");
}

LossDef PointwiseLoss(const std::string& op, Params params, const ValueRule& rule, Task task) {
  return {
      std::move(params),
      [=](Graph& graph, Attrs attrs, Activation output, const Column& targets,
          Mode mode) -> absl::StatusOr<LossNodes> {
        const Shape shape = VisibleShape(graph, output);
        const Shape sample = SampleOf(shape);
        const bool lacks_channel = sample == Batched(1, SampleOf(targets.shape()));
        const bool is_mask = lacks_channel && task == Task::kClassification;
        if (!is_mask && !SameSamples(sample, SampleOf(targets.shape()))) {
          return Mismatch(sample, sample, targets,
                          lacks_channel ? "give the targets that axis too"
                                        : "nothing is broadcast, so change the last layer's size");
        }
        if (attrs.Has("pos_weight")) {
          LS_TRY_ASSIGN(const int64_t run,
                        RunOfPositiveWeights(std::ssize(attrs.GetFloats("pos_weight")), sample));
          attrs.Set("pos_weight_run", run);
        }
        LS_TRY_ASSIGN(const ValueId prediction, ToVisibleOrder(graph, output));
        return AddLoss(graph, op, attrs, mode,
                       {.prediction = graph.View(prediction, {shape[0], NumElements(sample)}),
                        .target_rule = rule,
                        .task = task});
      }};
}

absl::StatusOr<LossNodes> BuildModelsOwnLoss(Graph& graph, const Attrs& /*attrs*/,
                                             Activation output, const Column& targets, Mode mode) {
  const Shape shape = VisibleShape(graph, output);
  if (NumElements(SampleOf(shape)) != 1) {
    return Invalid("the model's output must be one loss for each sample, [N] or [N, 1], but it is ",
                   FormatSampleShape(SampleOf(shape)), "; take each sample's mean in the model");
  }
  const bool trains = mode == Mode::kTraining;
  LossNodes nodes = {.targets = graph.Input({DType::kF32, {shape[0], targets.sample_elements()}}),
                     .prediction = graph.View(output.value, {shape[0], 1}),
                     .task = Task::kOther};
  LS_TRY_ASSIGN(const auto outputs,
                graph.AddNode("sum_losses", {nodes.prediction}, {{"gradient", trains}}));
  nodes.totals = outputs.back();
  if (trains) nodes.gradient = outputs.front();
  return nodes;
}

}  // namespace

void RegisterLosses(Registry& registry) {
  using enum ParamType;
  constexpr Bounds kWeight = {.min = 0, .max = 1e15};
  registry.Add(
      "cross_entropy",
      LossDef{{{"ignore_index", kInt, -100, {-kSize.max, kSize.max}},
               {"label_smoothing", kFloat, 0.0, kZeroToOne},
               {.name = "weight", .type = kFloats, .bounds = kWeight, .words = {"balanced"}},
               Optional("class_axis", kInt, {-1, 1})},
              BuildCrossEntropy});
  registry.Add("mse", PointwiseLoss("mse", {}, {}, Task::kRegression));
  registry.Add("l1", PointwiseLoss("l1", {}, {}, Task::kRegression));
  registry.Add("huber",
               PointwiseLoss("huber", {{"delta", kFloat, 1.0, kPositive}}, {}, Task::kRegression));
  const ValueRule probability = {
      .min = 0,
      .max = 1,
      .explanation = "bce_with_logits takes targets from 0 to 1; fix it, or use cross_entropy"};
  registry.Add("bce_with_logits",
               PointwiseLoss("bce_with_logits", {Optional("pos_weight", kFloats, kWeight)},
                             probability, Task::kClassification));
  registry.Add("model", LossDef{.build = BuildModelsOwnLoss, .needs_targets = false});
  registry.Add(TallyOps::kName, TallyOps{.classes = "tally_classes", .columns = "tally_columns"});
}

}  // namespace lockstep
