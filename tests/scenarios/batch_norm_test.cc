// Batch norm's groups through the life of a run. tests/core has the arithmetic.

#include <csignal>

#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

class GlobalBatchNorm : public ReproducibleJob {
 protected:
  GlobalBatchNorm() {
    WriteClassifier(64);
    WriteText("job.yaml", R"(
data: {train: {format: npy, inputs: x.npy, targets: y.npy}}
model:
  layers:
    - {type: linear, out_features: 8, bias: false}
    - {type: batch_norm1d}
    - {type: tanh}
    - {type: linear, out_features: 3}
loss: {type: cross_entropy}
optimizer: {type: sgd, lr: 1e-3}
train: {batch_size: 10, steps: 20}
)");
  }

  // The run's losses, by step, are those of one undisturbed rank.
  void ExpectOneRanksLosses() const {
    std::map<int64_t, double> losses;
    for (const Json& event : Events("step")) losses[event["step"]] = event["loss"];
    Train(1, absl::StrCat("--set train.steps=", losses.size()));
    for (const Json& event : Events("step"))
      ASSERT_NEAR(losses.at(event["step"]), event["loss"].get<double>(), 1e-4) << event["step"];
  }
};

TEST_F(GlobalBatchNorm, SurvivorsOfALossKeepTheWholeBatch) {
  Process launcher(Resume(4, "--set train.steps=1e9 --set cluster.max_restarts=1"));
  AwaitGroup(0, 4);
  for (const int left : {4, 3}) {
    const int64_t generation = Events("membership").back().at("generation");
    kill(WorkerPids()[1], SIGKILL);
    AwaitGroup(generation, left);
  }
  kill(launcher.pid(), SIGTERM);
  ASSERT_EQ(launcher.Wait().code, 75);
  ExpectOneRanksLosses();
}

TEST_F(GlobalBatchNorm, AResumeOnOtherRanksKeepsTheWholeBatch) {
  ResumeToEnd(4, "--set train.steps=7");
  EXPECT_THAT(ReadText("run/job.yaml"), HasSubstr(" auto_micro_batch_size: 3"));
  ASSERT_EQ(Lockstep("train run --resume -n 1 --set train.steps=12").code, 0);
  ResumeToEnd(3, "");
  ExpectOneRanksLosses();
}

TEST_F(GlobalBatchNorm, ABadLinkInMidRunIsCaughtAndChangesNoLoss) {
  Train(2, "--drill zero-link:from=0,to=1,step=5");
  EXPECT_THAT(Faults(), Not(testing::IsEmpty()));
  ExpectOneRanksLosses();
}

TEST_F(GlobalBatchNorm, AVersion1RunKeepsTheGroupsThatItHad) {
  CopyFixture("batch_norm_v1");
  ResumeToEnd(3, "--set train.steps=8");
  ResumeToEnd(3, "");  // From a checkpoint of today's format.
  EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")),
                    ParseArrays(ReadText("expected.safetensors")), 1e-4));
}

}  // namespace
}  // namespace lockstep::test
