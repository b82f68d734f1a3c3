// An evaluation's figures do not hide a class or a column on which the model fails.

#include <cmath>

#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Figures : public Scenario {
 protected:
  // In evaluation, the model's output is its input.
  static void WriteIdentity(const Array& outputs, const Array& targets, const std::string& loss) {
    WriteJob(outputs, targets, "\nmodel: {layers: [{type: dropout}]}\nloss: " + loss + kRest);
  }

  Json Evaluate(const std::string& arguments) const {
    const Result result = Lockstep("eval --json " + arguments);
    if (result.code != 0) throw std::runtime_error(result.err);
    return Json::parse(result.out);
  }

  static constexpr const char* kRest = "\noptimizer: {type: sgd}\ntrain: {batch_size: 4, steps: 1}";
};

TEST_F(Figures, EachTargetColumnHasItsOwnErrorsInTheUsersUnits) {
  WriteText("a.csv", "u,price,rating\n1,90000,1\n2,130000,5\n3,100000,2\n4,120000,4\n5,60000,3\n");
  WriteWeights("zero.safetensors", {{"0.weight", Array::Filled({2, 1}, 0)}});
  WriteText("job.yaml", R"(
data:
  train: {format: csv, path: a.csv, target: [price, rating]}
  eval: {path: a.csv}
  normalize_targets: auto
model: {weights: zero.safetensors, layers: [{type: linear, out_features: 2, bias: false}]}
loss: {type: mse}
optimizer: {type: sgd, lr: 1e-30}
train: {batch_size: 5, steps: 1}
checkpoint: {best: {metric: rmse}})");
  NoteRanks(2);
  const Result trained = Lockstep("train job.yaml --output run -n 2");
  ASSERT_EQ(trained.code, 0) << trained.err;

  // The model predicts the means, 100,000 and 3.
  const std::string columns = "'price': mae 2e+04, rmse 2.449e+04; 'rating': mae 1.2, rmse 1.414";
  EXPECT_THAT(trained.out, HasSubstr(columns));
  EXPECT_THAT(Lockstep("eval run -n 1").out, HasSubstr(columns));
  for (const Json& eval : {Events("eval").at(0), Evaluate("run -n 1")}) {
    const Json& rating = eval.at("columns").at(1);
    EXPECT_EQ(rating.at("name"), "rating");
    EXPECT_NEAR(rating.at("mae"), 1.2, 1e-6);
    EXPECT_NEAR(rating.at("rmse"), std::sqrt(2), 1e-6);
    EXPECT_NEAR(eval.at("mae"), (20000 + 1.2) / 2, 1e-2);
    EXPECT_NEAR(eval.at("rmse"), std::sqrt((6e8 + 2) / 2), 1e-2);
  }
  EXPECT_TRUE(std::filesystem::exists("run/best.safetensors"));
  ASSERT_EQ(Lockstep("report run").code, 0);
  EXPECT_THAT(ReadText("run/report.html"),
              HasSubstr(R"({"mae":1.2,"name":"rating","rmse":1.41421})"));
}

TEST_F(Figures, TheChannelsOfAnImageAreItsColumns) {
  WriteWeights("one.safetensors", {{"0.weight", {{2, 1, 1, 1}, {1, 10}}}});
  WriteJob({{1, 1, 1, 3}, {1, 2, 3}}, Array::Filled({1, 2, 1, 3}, 0), std::string(R"(
model:
  weights: one.safetensors
  layers: [{type: conv2d, out_channels: 2, kernel_size: 1, bias: false}]
loss: {type: mse})") + kRest);
  const Json columns = Evaluate("job.yaml -n 1").at("columns");
  EXPECT_EQ(columns.at(0).at("mae"), 2);
  EXPECT_EQ(columns.at(1).at("mae"), 20);
}

TEST_F(Figures, ColumnErrorsHaveTheSameBitsOnAnyNumberOfRanksInReproducibleMode) {
  auto random = SeededRandom();
  const Array outputs = Array::Normal({37, 12}, random);
  WriteIdentity(outputs, Array::Normal({37, 12}, random), "{type: mse}");
  const std::string job =
      "job.yaml --set train.reproducible=true --set train.micro_batch_size=2 -n ";
  NoteRanks(3);
  const Json alone = Evaluate(job + "1");
  EXPECT_EQ(alone.at("columns").size(), 12);
  EXPECT_EQ(Evaluate(job + "3"), alone);
  EXPECT_THAT(Lockstep("eval " + job + "1").out, HasSubstr("4 more columns"));
}

TEST_F(Figures, TheFinalLineGivesTheMajoritysShareAndTheClassThatIsNeverFound) {
  std::string table = "u,kind\n";
  for (int i = 0; i < 40; ++i) table += i < 2 ? "0,fraud\n" : "0,fair\n";
  WriteText("a.csv", table);
  WriteText("job.yaml", R"(
data: {train: {format: csv, path: a.csv, target: kind}, eval: {path: a.csv}}
model: {layers: [{type: linear, out_features: 1}]}
loss: {type: bce_with_logits}
optimizer: {type: sgd, lr: 5}
train: {batch_size: 40, steps: 3})");
  const std::string line =
      "accuracy 95.00% on 40 samples; majority class 95.00%; never predicted: 'fraud'\n";
  NoteRanks(2);
  EXPECT_THAT(Lockstep("train job.yaml --output run -n 2").out, HasSubstr(line));
  EXPECT_THAT(Lockstep("eval run -n 1").out, HasSubstr(line));
  EXPECT_EQ(Events("eval").back().at("majority_share"), 0.95);
  EXPECT_EQ(Events("eval").back().at("never_predicted"), Json::array({"fraud"}));
}

TEST_F(Figures, OfManyMissedClassesOnlyTheMostFrequentAreNamed) {
  // All logits are equal, so the model predicts class 0. Class 39 does not occur.
  Array targets = {{42}, {0, 7, 7, -100}};
  for (int c = 1; c < 39; ++c) targets.values.push_back(c);
  WriteIdentity(Array::Filled({42, 40}, 0), targets, "{type: cross_entropy}");
  NoteRanks(2);
  EXPECT_THAT(
      Lockstep("eval job.yaml -n 2").out,
      HasSubstr("; majority class 7.32%; never predicted: '7', '1', '2', '3', '4' and 33 more\n"));
}

TEST_F(Figures, EachLabelOfAMultiLabelTargetHasItsOwnMajority) {
  WriteIdentity({{4, 3}, {-1, 1, 1, -1, 1, -1, -1, 1, -1, -1, 1, -1}},
                {{4, 3}, {1, 0, 1, 0, 1, 0, 0, 1, 0, 0, 1, 1}}, "{type: bce_with_logits}");
  const Json eval = Evaluate("job.yaml -n 1");
  EXPECT_EQ(eval.at("majority_share"), (3 + 3 + 2) / 12.0);
  EXPECT_EQ(eval.at("never_predicted"), Json::array({"0", "not 1"}));
}

TEST_F(Figures, ATaggerGetsThemButNotALanguageModel) {
  const auto evaluate = [&](int64_t classes) {
    WriteWeights("e.safetensors", {{"0.weight", Array::Filled({5, classes}, 0)}});
    WriteJob({{1, 4}, {0, 1, 2, 4}}, {{1, 4}, {0, 0, 0, 1}},
             absl::StrCat("\nmodel: {weights: e.safetensors, layers: [{type: embedding, ",
                          "num_embeddings: 5, embedding_dim: ", classes,
                          "}]}\nloss: {type: cross_entropy}", kRest));
    return Lockstep("eval job.yaml -n 1").out;
  };
  EXPECT_THAT(evaluate(2), testing::EndsWith("majority class 75.00%; never predicted: '1'\n"));
  EXPECT_THAT(evaluate(5), testing::EndsWith("accuracy 75.00% on 1 sample\n"));
}

}  // namespace
}  // namespace lockstep::test
