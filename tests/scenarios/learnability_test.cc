// A job that cannot give a useful result is refused, and its error's advice makes it run.

#include <tuple>

#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

class Learnability : public Scenario {
 protected:
  // `sign` is 1 for the upper half of `u`, and `price` rises with it from 50.
  Learnability() {
    std::string table = "u,sign,price\n";
    for (int u = -10; u < 10; ++u)
      absl::StrAppend(&table, u, ",", u < 0 ? 0 : 1, ",", 60 + u, "\n");
    WriteText("a.csv", table);
  }

  // `last` follows a linear layer of `outputs`, on line 5.
  static void Write(const std::string& target, const std::string& loss, int outputs,
                    const std::string& last = "") {
    WriteText("job.yaml", absl::StrCat("data: {train: {format: csv, path: a.csv, features: [u], ",
                                       "target: ", target, "}, eval: {path: a.csv}}\n",
                                       "loss: {type: ", loss, "}\nmodel:\n  layers: [\n",
                                       "    {type: linear, out_features: ", outputs, "}", last, R"(]
optimizer: {type: adam, lr: 0.1}
train: {batch_size: 20, steps: 5})"));
  }

  void ExpectAccepted(const std::string& arguments = "") const {
    const Result result = Lockstep("check job.yaml -n 1 " + arguments);
    EXPECT_EQ(result.code, 0) << result.err;
  }

  // Gives the messages of a run that must succeed.
  std::string Succeed(const std::string& command) const {
    const Result result = Lockstep(command + " -n 1");
    EXPECT_EQ(result.code, 0) << result.err;
    return result.err;
  }
};

TEST_F(Learnability, ALastSigmoidBeforeBceWithLogitsIsRefusedAndTheJobLearnsWithoutIt) {
  Write("sign", "bce_with_logits", 1, ", {type: sigmoid}");
  ExpectRefusal("train job.yaml",
                {"job.yaml:5", "layer '1' (sigmoid)", "takes logits", "remove that layer"});
  Write("sign", "bce_with_logits", 1);
  Train(1, "--set train.steps=40 --set train.eval_every_steps=40");
  EXPECT_GE(Field("eval", "accuracy").back(), 0.95);
}

TEST_F(Learnability, OtherActivationsThatCannotGiveLogitsAreRefused) {
  for (const std::string type : {"relu", "gelu", "silu"}) {
    Write("sign", "bce_with_logits", 1, ", {type: " + type + "}");
    ExpectRefusal("check job.yaml", {"(" + type + ")", "takes logits"});
  }
  Write("sign", "bce_with_logits", 1,
        ", {type: sigmoid}, {type: dropout}, {type: permute, dims: [0, 1]}, {type: flatten}");
  ExpectRefusal("check job.yaml", {"layer '1' (sigmoid)", "from 0 to 1"});
}

TEST_F(Learnability, ALastActivationThatOnlyCapsTheProbabilitiesIsNamedAndTheJobLearns) {
  for (const auto& [loss, outputs, type] : {std::tuple("cross_entropy", 2, "sigmoid"),
                                            {"cross_entropy", 2, "tanh"},
                                            {"bce_with_logits", 1, "tanh"}}) {
    Write("sign", loss, outputs, absl::StrCat(", {type: ", type, "}"));
    EXPECT_THAT(Succeed("train job.yaml --output run --overwrite --set train.steps=40 "
                        "--set train.eval_every_steps=40"),
                HasSubstr("can never be sure"));
    EXPECT_GE(Field("eval", "accuracy").back(), 0.95) << loss << " after " << type;
  }
}

TEST_F(Learnability, ActivationsThatLeaveRoomForTheAnswerAreAccepted) {
  Write("sign", "cross_entropy", 2, ", {type: relu}");  // As SqueezeNet ends.
  ExpectAccepted();
  Write("sign", "bce_with_logits", 1, ", {type: sigmoid}, {type: linear, out_features: 1}");
  ExpectAccepted();
  Write("sign", "bce_with_logits", 1, ", {type: sigmoid}, {type: add, inputs: ['0', '1']}");
  ExpectAccepted();
  Write("sign", "mse", 1, ", {type: sigmoid}");
  ExpectAccepted();
  ExpectAccepted("--set data.normalize_targets.mean=0.02");  // Targets just below 0.
  Write("price", "mse", 1, ", {type: relu}");
  ExpectAccepted();
}

TEST_F(Learnability, ALastActivationThatCannotReachTheTargetsIsRefused) {
  const std::string normalized = "--set data.normalize_targets=auto";
  Write("price", "mse", 1, ", {type: sigmoid}");
  ExpectRefusal("check job.yaml", {"from 0 to 1", "cannot reach the targets", "a.csv"});
  for (const std::string type : {"relu", "tanh"}) {
    Write("price", "mse", 1, ", {type: " + type + "}");
    ExpectRefusal("check job.yaml " + normalized, {"normalize_targets", "remove that layer"});
  }
  Write("price", "mse", 1);
  Train(1, normalized);
}

TEST_F(Learnability, AModelThatIgnoresItsInputIsRefused) {
  Write("price", "mse", 1, ", {type: layer_norm}");
  ExpectRefusal("check job.yaml", {"(layer_norm)", "ignore its input", "remove that layer"});
  Write("price", "mse", 4, ", {type: dropout, p: 1}, {type: linear, out_features: 1}");
  ExpectRefusal("check job.yaml", {"(dropout)", "ignore its input", "lower p"});
  ExpectAccepted("--set model.layers.1.p=0.5");
  Write("price", "mse", 1, ", {type: dropout, p: 1}, {type: add, inputs: ['1', '0']}");
  ExpectAccepted();
}

TEST_F(Learnability, CrossEntropyOverOneOutputIsRefused) {
  Write("sign", "cross_entropy", 1);
  ExpectRefusal("check job.yaml", {"one output", "use bce_with_logits"});
  ExpectAccepted("--set loss.type=bce_with_logits");
}

TEST_F(Learnability, AResumeCannotBringALossThatTheModelCannotSuit) {
  Write("sign", "mse", 1, ", {type: sigmoid}");
  Train(1);
  ExpectRefusal("train run --resume --set train.steps=9 --set loss.type=bce_with_logits",
                {"(sigmoid)", "takes logits"});
}

TEST_F(Learnability, AnEarlierReleasesRunWithALastSigmoidEvaluatesPredictsAndResumes) {
  CopyFixture("sigmoid_v1");
  EXPECT_NEAR(Json::parse(Lockstep("eval run --json -n 1").out).at("loss"),
              Json::parse(ReadText("eval.json")).at("loss"), 1e-6);
  EXPECT_EQ(CountOf("\n", Lockstep("predict run --inputs a.csv").out), 13);
  Succeed("train run --resume --set train.steps=4");
  EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")),
                    ParseArrays(ReadText("step-4.safetensors")), 1e-6));
}

TEST_F(Learnability, ExtendingARunAtARateOfZeroIsRefusedAndTheAdviceWorks) {
  struct Case {
    std::string schedule;
    std::string advice;
    std::string fix;
  };
  Write("price", "mse", 1);
  for (const auto& [schedule, advice, fix] : std::vector<Case>{
           {"type=cosine --set schedule.total_steps=5", "total_steps to 20", "total_steps=20"},
           {"type=linear --set schedule.total_steps=5", "min_lr above 0", "min_lr=0.01"},
           {"type=step --set schedule.step_size=1 --set schedule.gamma=0.01",
            "raise schedule.step_size", "step_size=20"}}) {
    Train(1, "--set schedule." + schedule);
    const std::string extend = "train run --resume --set train.steps=20";
    ExpectRefusal(extend, {"steps 6 to 20 would learn nothing", advice});
    Succeed(absl::StrCat(extend, " --set schedule.", fix));
    EXPECT_GT(Field("step", "lr").at(19), 1e-4) << schedule;
  }
}

TEST_F(Learnability, TheOldCurveIsAdvisedOnlyWhereItStillHasARate) {
  Write("price", "mse", 1);
  const std::string extend = "train run --resume --set train.steps=10";
  Train(1, "--set schedule.type=cosine");
  const std::string refitted = Succeed(extend);
  EXPECT_THAT(refitted, HasSubstr("step 6 has the learning rate 0.05 rather than 0\n"));
  EXPECT_THAT(refitted, Not(HasSubstr("total_steps")));

  const std::string floored = "--set schedule.type=cosine --set schedule.min_lr=0.01";
  Train(1, floored);
  EXPECT_THAT(Succeed(extend), HasSubstr("set schedule.total_steps to 5"));
  Train(1, floored);
  Succeed(extend + " --set schedule.total_steps=5");
  EXPECT_EQ(Field("step", "lr").back(), 0.01);
}

TEST_F(Learnability, ARunThatEndsWithoutARateIsToldSoAndMayStillFinishAfterAnInterruption) {
  Write("price", "mse", 1);
  EXPECT_THAT(Succeed("train job.yaml --output run --set schedule.type=linear "
                      "--set schedule.total_steps=2 --set checkpoint.every_steps=4"),
              HasSubstr("fallen to 0 by step 3 of 5"));
  std::filesystem::remove("run/model.safetensors");
  std::filesystem::remove_all("run/checkpoints/step-00000005");
  EXPECT_THAT(Succeed("train run --resume"), HasSubstr("Resuming after step 4"));
}

TEST_F(Learnability, AWarmUpLongerThanTheRunAndARateOfZeroAreSaid) {
  Write("price", "mse", 1);
  const std::string train = "train job.yaml --output run --overwrite --set ";
  EXPECT_TRUE(
      Mentions(Succeed(train + "schedule.warmup_steps=500"),
               {"warm-up of 500 steps is longer than the run's 5", "only 0.001 of its 0.1"}));
  EXPECT_THAT(Succeed(train + "schedule.warmup_steps=2"), Not(HasSubstr("Note:")));
  EXPECT_THAT(Succeed(train + "optimizer.lr=0"), HasSubstr("no parameter will change"));
}

TEST_F(Learnability, TheBestLossIsNotComparedWithThatOfAnotherLoss) {
  Write("sign", "cross_entropy", 2);
  Train(1, "--set train.steps=30 --set checkpoint.best.metric=loss");
  const std::string best = ReadText("run/best.safetensors");
  // Smoothing raises every later loss above the best so far.
  Succeed("train run --resume --set train.steps=31 --set loss.label_smoothing=0.9");
  EXPECT_NE(ReadText("run/best.safetensors"), best);
}

}  // namespace
}  // namespace lockstep::test
