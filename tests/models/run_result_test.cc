// What a language model's run gives to its export and to later commands.

#include "tests/models/pretrained.h"

namespace lockstep::test {
namespace {

using RunResult = Pretrained;

TEST_F(RunResult, TheExportHoldsTheBestWeightsAndBringsTheRunsSplit) {
  Use("gpt2");
  // Training lowers the loss, so the first evaluation has the highest.
  const std::string job =
      "train job.yaml -n 1 --set data.eval.split=0.25 --set train.eval_every_steps=1 "
      "--set checkpoint.best.mode=max --set optimizer.lr=1e-4";
  const Result trained = Lockstep(job);
  ASSERT_EQ(trained.code, 0) << trained.err;
  EXPECT_THAT(trained.err, HasSubstr("Exported the run's best weights"));
  const std::string best = ReadText("runs/job/best.safetensors");
  ASSERT_FALSE(best == ReadText("runs/job/model.safetensors"));
  EXPECT_TRUE(ReadText("runs/job/huggingface/model.safetensors") == best);
  EXPECT_THAT(Lockstep("generate job.yaml --prompt-ids 1 --max-new-tokens 1").err,
              HasSubstr("best weights"));
  EXPECT_THAT(
      Lockstep("generate job.yaml --prompt-ids 1 --max-new-tokens 1 --set model.weights=null").err,
      HasSubstr("the pretrained weights"));

  Succeed(job + " --output next --set seed=3 --set model.pretrained=runs/job/huggingface");
  EXPECT_EQ(Json::parse(ReadText("next/data.json")).at("held_out"),
            Json::parse(ReadText("runs/job/data.json")).at("held_out"));
}

}  // namespace
}  // namespace lockstep::test
