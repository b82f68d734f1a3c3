// Ways in which other trainers have reported wrong numbers.

#include <cmath>
#include <numeric>
#include <set>

#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

using Numbers = Scenario;

// A model whose output is its input, until it is trained.
std::string IdentityClassifier(const std::string& train) {
  WriteWeights("start.safetensors", {{"0.weight", {{2, 2}, {1, 0, 0, 1}}}});
  return R"(
model: {weights: start.safetensors, layers: [{type: linear, out_features: 2, bias: false}]}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}
train: )" +
         train;
}

TEST_F(Numbers, UnevenAndEmptySharesEndAndMatchOneRank) {
  for (const auto& [samples, batches] :
       {std::pair{10, Floats{4, 4, 2, 4, 4, 2}}, {3, Floats{3, 3}}}) {
    WriteClassifier(samples);
    const Arrays alone = Train(1);
    const Floats losses = Field("step", "loss");
    for (const char* communicator : {"host", "tcp"}) {
      EXPECT_TRUE(
          Close(Train(4, absl::StrCat("--set cluster.communicator=", communicator)), alone, 1e-6));
      EXPECT_THAT(Field("step", "loss"), Pointwise(DoubleNear(1e-6), losses));
      EXPECT_EQ(Field("step", "samples"), batches);
      EXPECT_EQ(Events("membership").at(0).at("communicator"), communicator);
    }
  }
}

TEST_F(Numbers, EvaluationCountsEachSampleOnce) {
  Array logits = Array::Filled({21, 2}, 0);
  for (int64_t i = 0; i < 21; ++i) logits.at({i, i == 0 ? 1 : 0}) = 1;
  WriteJob(logits, Array::Filled({21}, 0), IdentityClassifier("{batch_size: 8, steps: 1}"));
  for (const int ranks : {1, 2, 4, 8}) {
    NoteRanks(ranks);
    const Json result = Json::parse(Lockstep(absl::StrCat("eval job.yaml --json -n ", ranks)).out);
    EXPECT_EQ(result.at("accuracy"), 20.0 / 21);
    EXPECT_EQ(result.at("samples"), 21);
    EXPECT_NEAR(result.at("loss"), std::log1p(std::exp(-1)) + 1.0 / 21, 1e-6);
  }
}

TEST_F(Numbers, EachEpochIsANewFullPermutationAndARerunRepeatsThem) {
  // The model predicts 0, so a step's loss is the square of its one sample's number.
  Array numbers = Array::Filled({12}, 0);
  std::iota(numbers.values.begin(), numbers.values.end(), 0);
  WriteJob(Array::Filled({12, 1}, 0), numbers, R"(
model: {layers: [{type: linear, out_features: 1, bias: false}]}
loss: {type: mse}
optimizer: {type: sgd}
train: {batch_size: 1, epochs: 3})");
  const auto order = [&](int ranks, const std::string& arguments) {
    Train(ranks, arguments);
    Floats samples = Field("step", "loss");
    for (double& sample : samples) sample = std::sqrt(sample);
    return samples;
  };
  const Floats first = order(2, "");
  ASSERT_EQ(first.size(), 36);
  std::set<Floats> epochs = {numbers.values};
  for (auto start = first.begin(); start != first.end(); start += 12) {
    EXPECT_TRUE(std::is_permutation(start, start + 12, numbers.values.begin()));
    EXPECT_TRUE(epochs.emplace(start, start + 12).second);
  }
  EXPECT_EQ(order(2, ""), first);
  EXPECT_EQ(order(1, ""), first);
  EXPECT_NE(order(2, "--set seed=5"), first);
  EXPECT_EQ(order(2, "--set data.shuffle=false --set train.epochs=1"), numbers.values);
}

TEST_F(Numbers, TheLossIsAMeanOverTargetsNotAMeanOfMeans) {
  // Sample 0 has one counted target, at loss 4; sample 1 has nine, at loss 1.
  Array logits = Array::Filled({2, 9, 2}, 0);
  Array targets = Array::Filled({2, 9}, 0);
  for (int64_t i = 0; i < 9; ++i) {
    logits.at({0, i, 1}) = std::log(std::expm1(4));
    logits.at({1, i, 1}) = std::log(std::expm1(1));
    if (i > 0) targets.at({0, i}) = -100;
  }
  WriteJob(logits, targets, IdentityClassifier("{batch_size: 2, steps: 1}"));
  const Arrays whole = Train(1);
  for (const auto& [ranks, arguments] : {std::pair{2, ""}, {1, "--set train.micro_batch_size=1"}}) {
    EXPECT_TRUE(Close(Train(ranks, arguments), whole, 1e-6));
    EXPECT_THAT(Field("step", "loss"), ElementsAre(DoubleNear(1.3, 1e-6)));
  }
}

TEST_F(Numbers, ARankWithNoTargetsAddsNothing) {
  const std::string job = IdentityClassifier("{batch_size: 4, steps: 3}");
  WriteJob({{2, 2}, {1, 2, -3, 4}}, {{2}, {0, 1}}, job);
  const Arrays alone = Train(1);
  const Floats losses = Field("step", "loss");
  WriteJob({{4, 2}, {1, 2, -3, 4, 5, 6, 7, 8}}, {{4}, {0, 1, -100, -100}}, job);
  EXPECT_TRUE(Close(Train(2, "--set data.shuffle=false"), alone, 1e-6));
  EXPECT_THAT(Field("step", "loss"), Pointwise(DoubleNear(1e-6), losses));
}

TEST_F(Numbers, AWholeBatchWithNoTargetsHasNoGradient) {
  WriteJob({{2, 2}, {1, 2, 3, 4}}, {{2}, {-100, 1}},
           IdentityClassifier("{batch_size: 1, steps: 1}"));
  EXPECT_THAT(Train(2, "--set data.shuffle=false").at("0.weight").values, ElementsAre(1, 0, 0, 1));
  EXPECT_THAT(Field("step", "loss"), ElementsAre(0));
}

TEST_F(Numbers, DropoutMasksDifferBySampleAndStepButNotByRank) {
  // With inputs of 1, weights of 0 and target 2^i for sample i, one step of SGD leaves in bit i of
  // each weight whether sample i kept that input. Targets of 0 make a step that changes nothing.
  constexpr int kWidth = 64;
  WriteWeights("start.safetensors", {{"1.weight", Array::Filled({1, kWidth}, 0)}});
  const auto masks = [&](int step, int ranks, const std::string& arguments = "") {
    Array targets = Array::Filled({4 * step}, 0);
    for (int i = 0; i < 4; ++i) targets.values[4 * (step - 1) + i] = 1 << i;
    WriteJob(Array::Filled({4 * step, kWidth}, 1), targets, R"(
  shuffle: false
model:
  weights: start.safetensors
  layers: [{type: dropout, p: 0.5}, {type: linear, out_features: 1, bias: false}]
loss: {type: mse}
optimizer: {type: sgd, lr: 1}
train: {batch_size: 4, epochs: 1})");
    const Array weights = Train(ranks, arguments).at("1.weight");
    std::vector<uint64_t> by_sample(4);
    for (int i = 0; i < 4; ++i) {
      for (const double w : weights.values) {
        by_sample[i] = by_sample[i] << 1 | (std::lround(w) >> i & 1);
      }
    }
    return by_sample;
  };
  std::set<uint64_t> distinct;
  for (const int step : {1, 2}) {
    const auto alone = masks(step, 1);
    distinct.insert(alone.begin(), alone.end());
    EXPECT_EQ(masks(step, 4), alone);
    EXPECT_EQ(masks(step, 2, "--set train.micro_batch_size=1"), alone);
  }
  EXPECT_EQ(distinct.size(), 8);
}

TEST_F(Numbers, RegressionReportsMaeAndRmseAndEvaluationSkipsDropout) {
  WriteJob({{3}, {1, 2, 3}}, {{3}, {1, 5, -1}}, R"(
model: {layers: [{type: dropout}]}
loss: {type: mse}
optimizer: {type: sgd}
train: {batch_size: 2, steps: 1})");
  const Json result = Json::parse(Lockstep("eval job.yaml --json -n 2").out);
  EXPECT_NEAR(result.at("mae"), 7.0 / 3, 1e-12);
  EXPECT_NEAR(result.at("rmse"), std::sqrt(25.0 / 3), 1e-12);
}

TEST_F(Numbers, ADivergedRunFailsAndSavesNothing) {
  WriteClassifier(10);
  const Result result = Lockstep(
      "train job.yaml --output run -n 2 --set loss.type=mse --set model.layers.2.out_features=1 "
      "--set optimizer.lr=1e9 --set train.steps=50 --set data.eval=null");
  EXPECT_EQ(result.code, 1);
  EXPECT_TRUE(Mentions(result.err, {"at step", "is not finite", "optimizer.lr"}));
  EXPECT_EQ(Events("fault").at(0).at("kind"), "nonfinite");
  EXPECT_FALSE(std::filesystem::exists("run/model.safetensors"));
}

}  // namespace
}  // namespace lockstep::test
