#include <cmath>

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

// With a weight of zero, and the identity for A and B, a layer's output is its adapter's mask.
TEST(Lora, EachAdapterDropsItsOwnInputsAndOnlyInTraining) {
  constexpr int64_t kWidth = 40;
  const Array ones = Array::Filled({25, kWidth}, 1);
  Array identity = Array::Filled({kWidth, kWidth}, 0);
  for (int64_t i = 0; i < kWidth; ++i) identity.values[i * (kWidth + 1)] = 1;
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
      feed[variable.value] = variable.is_adapter ? identity : Array::Filled(identity.shape, 0);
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
