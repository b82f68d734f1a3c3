// The cross_entropy, mse and bce_with_logits losses, and the rules that their targets must meet.

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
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

// Completes `nodes`, given the shape in which the op takes the model's output.
absl::StatusOr<LossNodes> AddLoss(Graph& graph, std::string_view op, const Attrs& attrs,
                                  Activation output, const Shape& shape, Mode mode,
                                  LossNodes nodes) {
  LS_TRY_ASSIGN(const ValueId prediction, ToVisibleOrder(graph, output));
  nodes.prediction = graph.View(prediction, shape);
  nodes.targets = graph.Input({nodes.target_rule.dtype, {shape[0], shape[1]}});
  LS_TRY_ASSIGN(const auto outputs, graph.AddNode(op, {nodes.prediction, nodes.targets},
                                                  attrs.With("gradient", mode == Mode::kTraining)));
  nodes.totals = outputs.back();
  nodes.takes_logits = nodes.task == Task::kClassification;
  if (mode == Mode::kTraining) nodes.gradient = outputs.front();
  return nodes;
}

absl::StatusOr<LossNodes> BuildCrossEntropy(Graph& graph, const Attrs& attrs, Activation output,
                                            const Column& targets, Mode mode) {
  const Shape shape = VisibleShape(graph, output);
  const int64_t classes = shape.back();
  const Shape positions(shape.begin() + 1, shape.end() - 1);
  const bool fits = SameSamples(positions, SampleOf(targets.shape()));
  if (!fits && shape.size() > 2 &&
      SampleOf(targets.shape()) == Shape(shape.begin() + 2, shape.end())) {
    Ints dims(shape.size());
    std::iota(dims.begin(), dims.end(), 0);
    std::rotate(dims.begin() + 1, dims.begin() + 2, dims.end());
    return Invalid(targets.source(), " has a class for each position of the model's output ",
                   FormatSampleShape(SampleOf(shape)), ", but classes must be the last axis; end ",
                   "the model with {type: permute, dims: [", absl::StrJoin(dims, ", "), "]}");
  }
  if (!fits) {
    const bool one_hot = SampleOf(targets.shape()) == SampleOf(shape);
    return Mismatch(SampleOf(shape), positions, targets,
                    one_hot ? "store class numbers rather than one-hot rows"
                            : "classes are the last axis, so is a flatten missing?");
  }
  if (classes < 2) {
    return Invalid("the model has one output; give it one per class, or use bce_with_logits");
  }
  const ValueRule rule = {.dtype = DType::kI32,
                          .min = 0,
                          .max = static_cast<double>(classes - 1),
                          .exception = static_cast<double>(attrs.GetInt("ignore_index")),
                          .explanation = absl::StrCat(
                              "the model has ", classes, " classes, numbered 0 to ", classes - 1,
                              "; number the labels so, give the last layer more outputs, or use "
                              "mse to predict a number")};
  return AddLoss(graph, "cross_entropy", attrs, output, {shape[0], NumElements(positions), classes},
                 mode, {.target_rule = rule, .task = Task::kClassification});
}

LossDef PointwiseLoss(const std::string& op, const ValueRule& rule, Task task) {
  return {{},
          [=](Graph& graph, const Attrs& attrs, Activation output, const Column& targets,
              Mode mode) -> absl::StatusOr<LossNodes> {
            const Shape shape = VisibleShape(graph, output);
            const Shape sample = SampleOf(shape);
            if (!SameSamples(sample, SampleOf(targets.shape()))) {
              return Mismatch(sample, sample, targets,
                              "nothing is broadcast, so change the last layer's size");
            }
            return AddLoss(graph, op, attrs, output, {shape[0], NumElements(sample)}, mode,
                           {.target_rule = rule, .task = task});
          }};
}

}  // namespace

void RegisterLosses(Registry& registry) {
  using enum ParamType;
  registry.Add("cross_entropy", LossDef{{{"ignore_index", kInt, -100, {-kSize.max, kSize.max}},
                                         {"label_smoothing", kFloat, 0.0, kZeroToOne}},
                                        BuildCrossEntropy});
  registry.Add("mse", PointwiseLoss("mse", {}, Task::kRegression));
  const ValueRule probability = {
      .min = 0,
      .max = 1,
      .explanation = "bce_with_logits takes targets from 0 to 1; fix it, or use cross_entropy"};
  registry.Add("bce_with_logits",
               PointwiseLoss("bce_with_logits", probability, Task::kClassification));
  registry.Add(TallyOps::kName, TallyOps{.classes = "tally_classes", .columns = "tally_columns"});
}

}  // namespace lockstep
