// What `lockstep predict` reads from a CSV file, and what it writes.

#include <cmath>

#include "absl/strings/str_split.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Predictions : public Scenario {
 protected:
  // Trains one linear layer on `text`, whose only feature is x, and keeps its weights.
  void TrainOn(const std::string& text, const std::string& keys, const std::string& loss,
               int outputs) {
    WriteText("a.csv", text);
    WriteText("job.yaml",
              absl::StrCat("data: {train: {format: csv, path: a.csv, ", keys, "}}\n",
                           "model: {layers: [{type: linear, name: head, out_features: ", outputs,
                           "}]}\n", "loss: {type: ", loss, "}\noptimizer: {type: sgd, lr: 0.1}\n",
                           "train: {batch_size: 2, steps: 1}\n"));
    weights_ = Train(1);
  }

  double Logit(int output, double x) const {
    return weights_.at("head.weight").values.at(output) * x +
           weights_.at("head.bias").values.at(output);
  }

  // Predicts for `text`, into out.jsonl. Leaves what the command said in `said_`.
  std::vector<Json> PredictJson(const std::string& text, const std::string& arguments = "") {
    WriteText("new.csv", text);
    const Result result = Lockstep("predict run --inputs new.csv --output out.jsonl " + arguments);
    EXPECT_EQ(result.code, 0) << result.err;
    said_ = result.err;
    std::vector<Json> rows;
    for (const auto line : absl::StrSplit(ReadText("out.jsonl"), '\n', absl::SkipEmpty())) {
      rows.push_back(Json::parse(line));
    }
    return rows;
  }

  void ExpectLinear(const std::vector<Json>& rows, const Floats& xs) const {
    ASSERT_EQ(rows.size(), xs.size());
    for (size_t i = 0; i < xs.size(); ++i)
      EXPECT_NEAR(rows[i].at("prediction"), Logit(0, xs[i]), 1e-4);
  }

  static double Sigmoid(double logit) { return 1 / (1 + std::exp(-logit)); }

  Arrays weights_;
  std::string said_;
};

TEST_F(Predictions, ChangedIdsAreCountedAndJsonLinesHasThemExactly) {
  const std::string text = "name,x,y\n-Xq3,1,1\n@bob,2,2\n-5,3,3\n007,4,4\n\"a\\\"\"\nb\",5,5\n";
  TrainOn(text, "target: y, id: name", "mse", 1);
  const Result csv = Lockstep("predict run --inputs a.csv");
  EXPECT_TRUE(Mentions(csv.out, {"\n'-Xq3,", "\n'@bob,", "\n-5,"}));
  EXPECT_TRUE(Mentions(csv.err, {"2 ids got a leading apostrophe", ".jsonl"}));
  EXPECT_THAT(Lockstep("predict run --inputs a.csv --output out.csv").err, HasSubstr("2 ids"));

  const std::vector<Json> rows = PredictJson(text);
  ExpectLinear(rows, {1, 2, 3, 4, 5});
  Strings ids;
  for (const Json& row : rows) ids.push_back(row.at("id"));
  EXPECT_THAT(ids, ElementsAre("-Xq3", "@bob", "-5", "007", "a\\\"\nb"));
  EXPECT_THAT(said_, testing::Not(HasSubstr("apostrophe")));
}

TEST_F(Predictions, EachClassHasItsProbability) {
  TrainOn("x,y\n1,ash\n2,\"fir, red\"\n3,oak\n", "target: y", "cross_entropy", 4);
  EXPECT_THAT(Lockstep("predict run --inputs a.csv").out,
              testing::StartsWith("id,prediction,probability,probability_ash,\"probability_fir, "
                                  "red\",probability_oak\n0,"));
  const Json row = PredictJson("x\n2\n").at(0);
  const double total = std::exp(Logit(0, 2)) + std::exp(Logit(1, 2)) + std::exp(Logit(2, 2));
  EXPECT_NEAR(row.at("probability_ash"), std::exp(Logit(0, 2)) / total, 1e-5);
  EXPECT_NEAR(row.at("probability_oak"), std::exp(Logit(2, 2)) / total, 1e-5);
  EXPECT_EQ(row.at("probability"),
            row.at("probability_" + row.at("prediction").get<std::string>()));
  EXPECT_EQ(row.at("id"), 0);
}

TEST_F(Predictions, OverAHundredClassesGetNoColumnEach) {
  for (const auto& [classes, columns] : {std::pair{100, 103U}, {101, 3U}}) {
    TrainOn("x,y\n1,0\n2,1\n", "target: y", "cross_entropy", classes);
    EXPECT_EQ(PredictJson("x\n2\n").at(0).size(), columns);
  }
}

TEST_F(Predictions, ABinaryClassifierGivesTheProbabilityOfBothClasses) {
  TrainOn("x,y\n1,no\n2,yes\n", "target: y", "bce_with_logits", 1);
  const std::vector<Json> rows = PredictJson("x\n-9\n9\n");
  for (const auto& [row, x] : {std::pair{rows.at(0), -9}, {rows.at(1), 9}}) {
    EXPECT_NEAR(row.at("probability_yes"), Sigmoid(Logit(0, x)), 1e-5);
    EXPECT_NEAR(row.at("probability_no"), Sigmoid(-Logit(0, x)), 1e-5);
    EXPECT_EQ(row.at("prediction"), Logit(0, x) > 0 ? "yes" : "no");
  }
}

TEST_F(Predictions, EachOfSeveralLabelsHasTheProbabilityThatItApplies) {
  TrainOn("x,wet,cold\n1,0,1\n2,1,1\n", "target: [wet, cold]", "bce_with_logits", 2);
  const std::vector<Json> rows = PredictJson("x\n-9\n9\n");
  for (const auto& [row, x] : {std::pair{rows.at(0), -9}, {rows.at(1), 9}}) {
    EXPECT_NEAR(row.at("probability_wet"), Sigmoid(Logit(0, x)), 1e-5);
    EXPECT_NEAR(row.at("probability_cold"), Sigmoid(Logit(1, x)), 1e-5);
    EXPECT_EQ(row.at("prediction_cold"), Logit(1, x) > 0 ? 1 : 0);
  }
}

TEST_F(Predictions, AGapNeedsARunThatSavedItsMeans) {
  const std::string text = "x,y\n1,0\n5,1\n";
  const std::string gap = "x,remark\n,a\n";
  TrainOn(text, "target: y", "mse", 1);
  WriteText("new.csv", gap);
  ExpectRefusal(
      "predict run --inputs new.csv --set data.train.missing=mean",
      {"new.csv:2: column 'x' is empty", "saved no mean", "a new run with missing: mean"});
  TrainOn(text, "target: y, missing: mean", "mse", 1);
  ExpectLinear(PredictJson(gap), {3});
}

TEST_F(Predictions, InputsWithNoHeaderMayLackTheTargetAndKeepTheirFirstRow) {
  TrainOn("Title\n 7  1\n 8  2\n", "target: 0, header: false, separator: ' ', skip_rows: 1", "mse",
          1);
  ExpectLinear(PredictJson("0 3\n0 4\n"), {3, 4});
  ExpectLinear(PredictJson("3\n4\n"), {3, 4});
  ExpectLinear(PredictJson("Title\n3\n", "--set data.train.skip_rows=1"), {3});
  ExpectLinear(PredictJson("3\n\n4\n"), {3, 4});
  EXPECT_THAT(said_, HasSubstr("new.csv:2: the row has no values"));
}

TEST_F(Predictions, InputsThatLackTheTrainingFilesHeaderGetAdviceThatWorks) {
  TrainOn("x,y\n1,0\n5,1\n", "target: y", "mse", 1);
  WriteText("new.csv", "3\n4\n");
  ExpectRefusal("predict run --inputs new.csv",
                {"--set data.train.header=false", "--set 'data.train.columns=["});
  ExpectLinear(PredictJson("3\n4\n", "--set data.train.header=false --set data.train.columns=[x]"),
               {3, 4});
}

}  // namespace
}  // namespace lockstep::test
