#include <cmath>
#include <numeric>

#include "core/model/layer.h"
#include "tests/ops/layer_check.h"
#include "tests/support/graph_runner.h"

namespace lockstep::test {
namespace {

TEST(Lora, AddsTheScaledProductToALinearLayer) {
  for (const bool use_rslora : {false, true}) {
    // The operands are x, the weight, the bias, A and B.
    const auto expected = [&](reference::Operands in) {
      Array y = reference::Linear(in.first(3));
      const Array low = reference::Linear(std::vector{in[0], in[3]});
      const Array change = reference::Linear(std::vector{low, in[4]});
      for (size_t i = 0; i < y.values.size(); ++i)
        y.values[i] += change.values[i] * 7 / (use_rslora ? std::sqrt(3.0) : 3);
      return y;
    };
    CheckLayers({.layers = {{"linear", {{"out_features", 21}}}},
                 .inputs = {{5, 19}},
                 .expected = expected,
                 .lora = LoraSpec{3, 7, 0, use_rslora, {"linear"}}});
  }
}

constexpr int64_t kWidth = 40;

Array Diagonal(double value) {
  Array matrix = Array::Filled({kWidth, kWidth}, 0);
  for (int64_t i = 0; i < kWidth; ++i) matrix.values[i * (kWidth + 1)] = value;
  return matrix;
}

// The outputs are about 6, where bf16 numbers lie 1/32 apart. The next product rounds them.
TEST(Lora, AChangeBelowTheLastPlaceOfBf16CountsOnAverage) {
  constexpr double kChange = 1.0 / 256;
  auto random = SeededRandom();
  Array inputs = Array::Normal({500, kWidth}, random);
  for (double& value : inputs.values) value = 1 + value / 8;
  Array weight = Array::Normal({kWidth, kWidth}, random);
  for (double& value : weight.values) value = (6 + value) / kWidth;
  const auto mean_output = [&](double change) {
    Model model = {.graph = Graph(Builtins(), {Precision::kBf16})};
    const ValueId x = model.graph.Input({DType::kF32, inputs.shape});
    const ValueId next = model.graph.Input({DType::kF32, weight.shape});
    const LayerSpec spec = {"linear", {{"out_features", kWidth}, {"bias", false}}, "q"};
    const LayerContext::Shared shared = {{}, LoraSpec{kWidth, kWidth, 0, false, {"q"}}};
    LayerContext context(model, spec, {{x}}, shared);
    ValueId y = Must(Must(Builtins().Find<LayerDef>("linear"))->build(context)).value;
    y = Must(
        model.graph.Apply("matmul", {y, next}, {{"transpose_a", false}, {"transpose_b", false}}));
    const std::map<ValueId, Array> feed = {{x, inputs},
                                           {next, Diagonal(1)},
                                           {model.variables.at(0).value, weight},
                                           {model.variables.at(1).value, Diagonal(1)},
                                           {model.variables.at(2).value, Diagonal(change)}};
    const std::vector<double> outputs = RunGraph(model.graph, feed, {y}, 1)[0].values;
    return std::reduce(outputs.begin(), outputs.end()) / static_cast<double>(outputs.size());
  };
  EXPECT_NEAR(mean_output(kChange) - mean_output(0), kChange, kChange / 5);
}

// With a weight of zero, and the identity for A and B, a layer's output is its adapter's mask.
TEST(Lora, EachAdapterDropsItsOwnInputsAndOnlyInTraining) {
  const Array ones = Array::Filled({25, kWidth}, 1);
  const auto mask_of = [&](const std::string& name, Mode mode) {
    Model model = {.graph = Graph(Builtins())};
    model.draw_position = model.graph.Input({DType::kI64, {3}});
    const ValueId x = model.graph.Input({DType::kF32, ones.shape});
    const LayerSpec spec = {"linear", {{"out_features", kWidth}, {"bias", false}}, name};
    const LayerContext::Shared shared = {{}, LoraSpec{kWidth, kWidth, 0.5, false, {name}}, mode};
    LayerContext context(model, spec, {{x}}, shared);
    const Activation y = Must(Must(Builtins().Find<LayerDef>("linear"))->build(context));
    std::map<ValueId, Array> feed = {{x, ones}, {model.draw_position, Array::Filled({3}, 1)}};
    for (const Variable& variable : model.variables) {
      EXPECT_NE(variable.frozen, variable.is_adapter);
      feed[variable.value] = Diagonal(variable.is_adapter ? 1 : 0);
    }
    return RunGraph(model.graph, feed, {y.value}, 1)[0].values;
  };
  const std::vector<double> mask = mask_of("q", Mode::kTraining);
  EXPECT_NEAR(std::ranges::count(mask, 2.0), 500, 60);
  EXPECT_EQ(std::ranges::count(mask, 2.0) + std::ranges::count(mask, 0.0), 1000);
  EXPECT_NE(mask_of("k", Mode::kTraining), mask);
  EXPECT_EQ(mask_of("q", Mode::kEvaluation), ones.values);
}

}  // namespace
}  // namespace lockstep::test
