// Class weights, groups, metrics, the weights' average and early stopping, in one job that is
// stopped, resumed, damaged and robbed of ranks.

#include <csignal>

#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

class Recipe : public ReproducibleJob {
 protected:
  // No evaluation improves on the first by 9, so a run stops at the step 3 * (patience + 1).
  static std::string Settings(int patience) {
    return absl::StrCat(
        "--set loss.weight=balanced --set optimizer.groups=[{match:\t[conv.*],lr:\t0.002}]"
        " --set train.metrics=[f1,auc] --set train.ema_decay=0.9 --set train.eval_every_steps=3"
        " --set train.early_stopping.min_delta=9 --set train.early_stopping.patience=",
        patience, " --set train.steps=900 ");
  }

  static void ExpectEarlyStopAt(int64_t step) {
    EXPECT_EQ(LastEvent().at("status"), "done");
    EXPECT_EQ(LastEvent().at("step"), step);
    EXPECT_TRUE(Events("eval").back().contains("early_stop"));
  }
};

TEST_F(Recipe, AResumedRunStopsWhereAnUndisturbedOneDoesAndStaysStopped) {
  // The first part ends in an evaluation that the whole run would not have.
  ResumeToEnd(3, Settings(4) + "--set train.steps=7");
  ResumeToEnd(1, Settings(4) + "--set train.steps=9");
  EXPECT_TRUE(Mentions(ResumeToEnd(2, Settings(4)),
                       {"f1 0.", "auc 0.", "with the averaged weights",
                        "Stopping early after step 15: loss has not improved by more than 9"}));
  ExpectEarlyStopAt(15);
  ExpectUnbroken(Settings(4));

  EXPECT_TRUE(Mentions(ResumeToEnd(2, Settings(4) + "--set train.steps=950"),
                       {"early stopping ends the run at step 15", "has already finished"}));
  ExpectEarlyStopAt(15);
  ResumeToEnd(3, Settings(6));
  ExpectEarlyStopAt(21);
  const std::string resumed = ReadText("run/model.safetensors");
  Train(1, Settings(6));
  EXPECT_TRUE(resumed == ReadText("run/model.safetensors"));
}

TEST_F(Recipe, TheResultIsTheBestAverageAndEvalRepeatsItsFigures) {
  ResumeToEnd(3, Settings(2) + "--set train.early_stopping.mode=max");
  const std::vector<Json> evals = Events("eval");
  const Json best = std::ranges::max(evals, {}, [](const Json& eval) { return eval.at("loss"); });
  ASSERT_NE(best.at("step"), evals.back().at("step"));
  const Json again = Json::parse(Lockstep("eval run --json -n 2").out);
  for (const char* key : {"loss", "f1", "auc", "confusion"}) EXPECT_EQ(again.at(key), best.at(key));
}

TEST_F(Recipe, ItsStateOutlivesRankZero) {
  const std::string settings = Settings(19) + "--drill slow:rank=1,ms=30";
  Process launcher(Resume(3, settings));
  WaitUntil([] { return Events("eval").size() >= 3; });
  kill(WorkerPids()[0], SIGKILL);
  const Result result = launcher.Wait();
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_THAT(Faults(), ElementsAre("rank_lost reform [0]"));
  ExpectEarlyStopAt(60);
  ExpectUnbroken(Settings(19));
}

// The average begins right after the weights, whose tensors are each padded to 64 words.
TEST_F(Recipe, ABitThatFlipsInTheAverageIsFoundAndRolledBack) {
  const Result result =
      Process(
          Resume(1, Settings(4) +
                        "--set checkpoint.every_steps=4 --drill flip-weight:rank=0,step=11,at=850"))
          .Wait();
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_THAT(Faults(), ElementsAre("replica_mismatch roll_back [0]"));
  ExpectEarlyStopAt(15);
  ExpectUnbroken(Settings(4));
}

TEST_F(Recipe, TrainingGoesOnFromTheUnaveragedWeights) {
  ResumeToEnd(2, "--set train.steps=5");
  ResumeToEnd(2, "--set train.steps=10 --set train.ema_decay=0.9");
  ResumeToEnd(2, "--set train.steps=15");
  const std::string resumed = ReadText("run/model.safetensors");
  Train(1, "--set train.steps=15");
  EXPECT_TRUE(resumed == ReadText("run/model.safetensors"));
}

TEST_F(Recipe, WrongSettingsAreRefused) {
  const auto refused = [&](const std::string& settings, const Strings& parts) {
    ExpectRefusal("check job.yaml --set " + settings, parts);
  };
  refused("loss.weight=[1,2]", {"each of the model's 5 classes, but has 2"});
  refused("loss.weight=[0,0,0,0,0]", {"every class has the weight 0"});
  refused("loss.weight=balance", {"weight", "or balanced"});
  refused("loss.class_axis=0", {"class_axis must be 1 or -1"});
  refused("loss.type=model", {"reads no targets"});
  refused("optimizer.groups=conv.*", {"write optimizer.groups as a list"});
  refused("schedule={warmup_steps:\t2,warmup_ratio:\t0.1}", {"keep one"});
  refused("train.ema_decay=1", {"ema_decay", "below 1"});
  refused("train.ema_warmup=false", {"needs ema_decay"});
  refused("train.early_stopping=true", {"{metric: loss, patience: 3}"});
  refused("train.early_stopping.metric=rmse", {"gives no rmse", "f1 or auc"});
  refused("train.early_stopping.patience=2 --set data.eval=null",
          {"early_stopping needs data.eval"});
  EXPECT_EQ(Lockstep("check job.yaml --set schedule.warmup_ratio=0.1").code, 0);
}

}  // namespace
}  // namespace lockstep::test
