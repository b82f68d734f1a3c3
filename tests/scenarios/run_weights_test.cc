// Which of a run's weights a command takes, and what comes with them.

#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class RunsWeights : public Scenario {
 protected:
  // The target is `slope` times the input.
  static void WriteRows(const std::string& path, int first, int end, int slope = 3) {
    std::string rows = "u,y\n";
    for (int u = first; u < end; ++u) absl::StrAppend(&rows, u, ",", slope * u, "\n");
    WriteText(path, rows);
  }

  void SetUp() override {
    WriteRows("a.csv", 0, 100);
    WriteText("p.csv", "u\n90\n");
    WriteText("job.yaml", R"(
data: {train: {format: csv, path: a.csv, target: y}, eval: {split: 0.2}, normalize: auto,
       normalize_targets: auto}
model: {layers: [{type: linear, out_features: 1}]}
loss: {type: mse}
optimizer: {type: sgd, lr: 0.45}
train: {batch_size: 100, steps: 8}
checkpoint: {best: {metric: loss}}
)");
  }

  Result Succeed(const std::string& arguments) const {
    const Result result = Lockstep(arguments);
    EXPECT_EQ(result.code, 0) << arguments << ": " << result.err;
    return result;
  }

  double Prediction(const std::string& job) const {
    const std::string table = Succeed("predict --inputs p.csv " + job).out;
    return std::stod(table.substr(table.rfind(',') + 1));
  }

  double Loss(const std::string& job) const {
    return Json::parse(Succeed("eval -n 1 --json " + job).out).at("loss");
  }

  // A rate that is too high makes each step worse than the one before.
  static constexpr const char* kDiverges =
      " -n 1 --set optimizer.lr=1.2 --set train.steps=3 --set train.eval_every_steps=1";
  static constexpr const char* kStandsStill = " -n 1 --set optimizer.lr=1e-9 --set train.steps=1";
};

TEST_F(RunsWeights, GoingOnWithNewRowsKeepsTheirScaleHoweverTheyAreNamed) {
  Train(1);
  // With the same slope, a new scale of the targets would make up for that of the inputs.
  WriteRows("b.csv", 200, 220, /*slope=*/5);
  fs::create_symlink("run/best.safetensors", "link.safetensors");
  for (const std::string job :
       {"run", "job.yaml --set model.weights=run/model.safetensors",
        "job.yaml --set model.weights=link.safetensors",
        "job.yaml --set model.weights=run/checkpoints/step-00000008/model.safetensors"}) {
    Succeed("train --output new --overwrite --set data.train.path=b.csv " + job + kStandsStill);
    EXPECT_NEAR(Prediction("new"), 270, 0.01) << job;
  }
  // The new run needs nothing of the first.
  fs::remove_all("run");
  Succeed("train new --resume -n 2 --set train.steps=2");
  EXPECT_NEAR(Prediction("new"), 270, 0.01);
}

TEST_F(RunsWeights, RefitHoldsForOneRunOnly) {
  Train(1);
  WriteRows("b.csv", 200, 220);
  Succeed(absl::StrCat("train run --output new --set data.refit=true --set data.train.path=b.csv",
                       kStandsStill));
  const auto mean = [](const std::string& run) -> double {
    return Json::parse(ReadText(run + "/data.json")).at("normalize").at("mean").at(0);
  };
  EXPECT_NEAR(mean("new"), 209.5, 3);
  Succeed("train new --resume -n 1 --set train.steps=2");
  WriteRows("b.csv", 400, 420);
  Succeed("train new --output third -n 1");
  EXPECT_EQ(mean("third"), mean("new"));
}

TEST_F(RunsWeights, TheAdviceForRowsThatTheyCannotReadWorks) {
  WriteText("a.csv", "u,town,y\n1,Bonn,ant\n2,Kiel,bee\n");
  Train(1,
        "--set data.eval=null --set checkpoint.best=null --set data.normalize_targets=null "
        "--set loss.type=cross_entropy --set model.layers.0.out_features=3");
  const std::string next = "train run --output new --overwrite -n 1";
  WriteText("a.csv", "u,town,y\n1,Bonn,ant\n2,Kiel,bee\n3,Kiel,cow\n");
  ExpectRefusal(next, {"'cow'", "data.refit: true"});
  Succeed(next + " --set data.refit=true");
  WriteText("a.csv", "u,town,y\n1,Bonn,ant\n2,Kiel,bee\n3,Ulm,bee\n");
  ExpectRefusal(next, {"a.csv:4: column 'town'", "--set model.weights=null"});
  EXPECT_THAT(Lockstep(next).err, testing::Not(HasSubstr("refit")));
  Succeed(next + " --set model.weights=null");
  WriteText("a.csv", "u,v,town,y\n1,5,Bonn,ant\n2,6,Kiel,bee\n");
  ExpectRefusal(next, {"column 'v'", "data.train.exclude"});
  Succeed(next + " --set data.train.exclude=v");
}

TEST_F(RunsWeights, ARefitToMoreClassesKeepsAllButTheLastLayer) {
  WriteText("a.csv", "u,y\n1,ant\n2,bee\n");
  WriteText("job.yaml", R"(
data: {train: {format: csv, path: a.csv, target: y}}
model: {layers: [{type: linear, out_features: 4}, {type: linear, out_features: 2}]}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 2, steps: 2}
)");
  const Arrays before = Train(1);
  const std::string next = absl::StrCat("train run --output new --set seed=1", kStandsStill);
  const std::string wider = " --set model.layers.1.out_features=3";
  ExpectRefusal(next + wider, {"tensor '1.weight'"});

  WriteText("a.csv", "u,y\n1,ant\n2,bee\n3,cow\n");
  ExpectRefusal(next, {"'cow'", "data.refit: true"});
  const std::string refit = next + " --set data.refit=true";
  ExpectRefusal(refit, {"give the last layer more outputs"});
  EXPECT_TRUE(Mentions(Succeed(refit + wider).err, {"layer '1'", "untrained"}));
  const Arrays after = ParseArrays(ReadText("new/model.safetensors"));
  EXPECT_TRUE(Close({{"first", after.at("0.weight")}}, {{"first", before.at("0.weight")}}, 1e-6));
  Succeed("train new --resume -n 1 --set train.steps=2");
  EXPECT_THAT(Succeed("predict new --inputs p.csv").out, HasSubstr("probability_cow"));
}

TEST_F(RunsWeights, AnotherSeedAndOtherOrderAreEvaluatedOnTheSameSamples) {
  Train(1, "--set train.steps=1 --set optimizer.lr=0.01");
  const double loss = Field("eval", "loss").back();
  std::string rows = "u,y\n";
  for (int u = 99; u >= 0; --u) absl::StrAppend(&rows, u, ",", 3 * u, "\n");
  WriteText("a.csv", rows);
  Succeed(absl::StrCat("train run --output new --set seed=5", kStandsStill));
  EXPECT_NEAR(Events("eval", "new").back().at("loss").get<double>(), loss, 1e-6);
  EXPECT_NEAR(Loss("new"), loss, 1e-6);
  EXPECT_NEAR(Loss("run --set seed=6"), loss, 1e-6);
}

TEST_F(RunsWeights, EveryCommandTakesTheBestAndSaysSo) {
  Succeed(absl::StrCat("train job.yaml --output run", kDiverges));
  const Floats losses = Field("eval", "loss");
  ASSERT_GT(losses.back(), 2 * losses.front());
  const std::string last = (fs::current_path() / "run/model.safetensors").string();
  EXPECT_NEAR(Loss("run") / losses.front(), 1, 1e-5);
  EXPECT_NEAR(Loss("run --weights " + last) / losses.back(), 1, 1e-5);
  EXPECT_EQ(Prediction("run"), Prediction("run --weights run/best.safetensors"));
  for (const char* command : {"eval run -n 1", "predict run --inputs p.csv"}) {
    EXPECT_TRUE(Mentions(Succeed(command).err, {"best weights", "--weights " + last}));
  }
  EXPECT_TRUE(Mentions(Succeed(absl::StrCat("train run --output new", kStandsStill)).err,
                       {"best weights", "--set model.weights=" + last}));
  EXPECT_NEAR(Loss("new") / losses.front(), 1, 1e-5);
}

TEST_F(RunsWeights, ARunThatWentOnWithoutABestRuleGivesItsLast) {
  Succeed(absl::StrCat("train job.yaml --output run", kDiverges));
  Succeed("train run --resume -n 1 --set checkpoint.best=null --set train.steps=4");
  EXPECT_NEAR(Loss("run") / Field("eval", "loss").back(), 1, 1e-5);
  EXPECT_THAT(Succeed("predict run --inputs p.csv").err, HasSubstr("last weights"));
}

TEST_F(RunsWeights, AJobFileStandsForTheRunThatItMade) {
  Train(1, "--set train.steps=1 --set optimizer.lr=0.01");
  fs::copy_file("run/model.safetensors", "base.safetensors");
  WriteText("tune.yaml", "extends: job.yaml\nmodel: {weights: base.safetensors}\n");
  const double base = Loss("tune.yaml");
  Succeed("train tune.yaml -n 1 --set train.steps=9");
  EXPECT_LT(Loss("tune.yaml"), 1e-3 * base);
  EXPECT_LT(Loss("runs/tune/job.yaml"), 1e-3 * base);
  EXPECT_NEAR(Prediction("tune.yaml"), 270, 0.01);
  EXPECT_EQ(Loss("tune.yaml --weights base.safetensors"), base);

  fs::copy_file("a.csv", "b.csv");
  const std::string other = "extends: job.yaml\ndata: {train: {path: b.csv}}\n";
  WriteText("tune.yaml", other + "model: {weights: base.safetensors}\n");
  EXPECT_TRUE(Mentions(Succeed("eval tune.yaml -n 1").err,
                       {"trained by another job", "data.train.path", "base.safetensors"}));
  WriteText("tune.yaml", other);
  ExpectRefusal("eval tune.yaml", {"runs/tune was trained by another job", "name that folder"});
  EXPECT_LT(Loss("runs/tune"), 1e-3 * base);
}

TEST_F(RunsWeights, EachTargetColumnIsLearnedOnItsOwnScale) {
  std::string rows = "u,price,rating\n";
  for (int u = 0; u < 100; ++u) absl::StrAppend(&rows, u, ",", 5000 * u, ",", 5 - 0.04 * u, "\n");
  WriteText("a.csv", rows);
  for (const char* scale : {"auto", "{mean:\t[250000,3],std:\t[150000,1]}"}) {
    Train(1, absl::StrCat("--set data.train.target=[price,rating] --set optimizer.lr=0.8 ",
                          "--set model.layers.0.out_features=2 --set train.steps=6 ",
                          "--set data.normalize_targets=", scale));
    EXPECT_NEAR(Prediction("run"), 1.4, 0.01) << scale;
  }
}

}  // namespace
}  // namespace lockstep::test
