// The figures of an evaluation whose loss is not built in.

#include <cmath>

#include "core/model/layer.h"
#include "lockstep/training.h"
#include "tests/support/testing.h"

namespace lockstep::test {
namespace {

class OwnLoss : public testing::Test {
 protected:
  // The linear layer's outputs are 0.
  OwnLoss() {
    job_.data = {.train = {"npy", "x", "y"}, .eval = DataSource{"npy", "x", "y"}};
    job_.model.layers = {{"linear", {{"out_features", 2}, {"bias", false}}}};
    job_.loss = {"own"};
    job_.optimizer = {"sgd"};
    job_.train = {.batch_size = 2, .steps = 1};
  }

  // The loss is the built-in `op`, which it gives out as one of `task`.
  absl::StatusOr<TrainedModel> TrainWith(const std::string& op, Task task) const {
    const auto build = [=](Graph& graph, const Attrs&, Activation output, const Column&,
                           Mode mode) -> absl::StatusOr<LossNodes> {
      const bool trains = mode == Mode::kTraining;
      LossNodes nodes = {.targets = graph.Input(graph.spec(output.value)), .task = task};
      LS_TRY_ASSIGN(const auto results,
                    graph.AddNode(op, {output.value, nodes.targets}, {{"gradient", trains}}));
      nodes.totals = results.back();
      if (trains) {
        nodes.prediction = output.value;
        nodes.gradient = results.front();
      }
      return nodes;
    };
    Registry registry = Builtins();
    registry.Add("own", LossDef{{}, build});
    return TrainOnThreads(
        registry, job_,
        {.ranks = {.count = 2},
         .arrays = {{"x", ViewOf(inputs_, {2, 1})}, {"y", ViewOf(targets_, {2, 2})}}});
  }

  const std::vector<float> inputs_ = {0, 0};
  const std::vector<float> targets_ = {0.25, 1, 0.75, 0};
  Job job_;
};

// Its loss is not the squared error, so the root of that loss is not the RMSE.
TEST_F(OwnLoss, ARegressionHasTheErrorsOfItsOutputs) {
  job_.data.normalize_targets = Normalization{{0}, {1, 2}};
  const EvalReport eval = Must(TrainWith("bce_with_logits", Task::kRegression)).eval.value();
  ASSERT_EQ(eval.columns.size(), 2);
  EXPECT_DOUBLE_EQ(eval.columns[1].rmse, std::sqrt(0.5));
  EXPECT_DOUBLE_EQ(eval.mae.value(), 0.5);
  EXPECT_DOUBLE_EQ(eval.rmse.value(), std::sqrt(1.625 / 4));
}

TEST_F(OwnLoss, AClassifierThatDoesNotTakeLogitsMayEndInASigmoid) {
  job_.model.layers.push_back({"sigmoid"});
  const EvalReport eval = Must(TrainWith("mse", Task::kClassification)).eval.value();
  EXPECT_DOUBLE_EQ(eval.loss, 0.625 / 4);
  EXPECT_FALSE(eval.majority_share);
}

}  // namespace
}  // namespace lockstep::test
