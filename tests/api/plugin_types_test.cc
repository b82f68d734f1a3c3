// A plugin's value whose type is not the one that Lockstep stores it as is refused, never misread.

#include "core/graph/autodiff.h"
#include "core/model/layer.h"
#include "core/model/optimizer.h"
#include "lockstep/training.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

class PluginTypes : public testing::Test {
 protected:
  // The op "own" gives its first input's shape as float64. It has no kernel.
  PluginTypes() {
    job_.data = {.train = {"npy", "x", "x"}};
    job_.model.layers = {{"linear", {{"out_features", 1}}}};
    job_.loss = {"mse"};
    job_.optimizer = {"sgd"};
    job_.train = {.batch_size = 2, .steps = 1};
    registry_.Add("own", OpDef{[](const Specs& in, const Attrs&) -> absl::StatusOr<Specs> {
                    return Specs{{DType::kF64, in.front().shape}};
                  }});
  }

  absl::Status Attempt() const {
    const std::vector<float> values = {1, 2};
    return TrainOnThreads(registry_, job_, {.arrays = {{"x", ViewOf(values, {2, 1})}}}).status();
  }

  Registry registry_ = Builtins();
  Job job_;
};

TEST_F(PluginTypes, AnUpdatesStatisticsMustBeFloat64) {
  const auto build = [](LayerContext& layer) -> absl::StatusOr<Activation> {
    LS_TRY_ASSIGN(const ValueId state, layer.AddState("sum", {DType::kF32, {2, 1}}, 0));
    layer.UpdateEachStep("add", {}, layer.input().value, {state});
    return layer.input();
  };
  registry_.Add("own", LayerDef{.build = build});
  job_.model.layers.push_back({"own"});
  EXPECT_TRUE(FailsWith(Attempt(), {"layer '1' (own)", "statistics", "must be float64"}));
}

TEST_F(PluginTypes, AnOptimizerMustKeepTheTypeOfWhatItUpdates) {
  const auto no_state = [](const Attrs&) -> absl::StatusOr<Strings> { return Strings(); };
  registry_.Add("own", OptimizerDef{{{"lr", ParamType::kFloat, 0.1}}, "own", no_state});
  job_.optimizer = {"own"};
  EXPECT_TRUE(FailsWith(Attempt(), {"the op own", "same type and shape"}));
}

TEST_F(PluginTypes, ALossMustTakeTargetsOfItsRulesTypeAndGiveFloat64Totals) {
  DType target_type = DType::kI64;
  const auto build = [&](Graph& graph, const Attrs&, Activation output, const Column&,
                         Mode) -> absl::StatusOr<LossNodes> {
    return LossNodes{.targets = graph.Input({target_type, {2, 1}}), .totals = output.value};
  };
  registry_.Add("own", LossDef{{}, build});
  job_.loss = {"own"};
  EXPECT_TRUE(FailsWith(Attempt(), {"own: its targets must be float32, not int64"}));
  target_type = DType::kF32;
  EXPECT_TRUE(FailsWith(Attempt(), {"own: its totals must be float64, not float32"}));
}

TEST_F(PluginTypes, AParametersGradientMustBeFloat32) {
  const auto infer = [](const Specs& in, const Attrs&) -> absl::StatusOr<Specs> { return in; };
  const auto gradient = [](Backward& backward) -> absl::Status {
    return backward.Derive(0, "own", {backward.output_gradient()});
  };
  registry_.Add("widens", OpDef{infer, gradient});
  const auto build = [](LayerContext& layer) -> absl::StatusOr<Activation> {
    LS_TRY_ASSIGN(const ValueId bias, layer.AddParameter("bias", layer.input_shape(), {}));
    LS_TRY_ASSIGN(const ValueId copy, layer.graph().Apply("widens", {bias}));
    LS_TRY_ASSIGN(const ValueId sum, layer.graph().Apply("add", {layer.input().value, copy}));
    return Activation{sum};
  };
  registry_.Add("own", LayerDef{.build = build});
  job_.model.layers.push_back({"own"});
  EXPECT_TRUE(FailsWith(Attempt(), {"the gradient of 1.bias must be float32, not float64"}));
}

}  // namespace
}  // namespace lockstep::test
