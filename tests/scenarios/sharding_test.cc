// Sharded jobs on one machine, beside the unsharded job on one rank.

#include <csignal>

#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Sharding : public ReproducibleJob {
 protected:
  static constexpr const char* kShard = " --set train.shard=true";

  // A job with tensors of several pieces, and all that changes how they are updated.
  static void WriteWideJob(int width) {
    auto random = SeededRandom();
    WriteJob(Array::Normal({50, 8}, random), Array::Below({50}, 3, random),
             absl::StrCat(R"(
model:
  layers:
    - {type: linear, name: stem, out_features: )",
                          width, R"(}
    - {type: layer_norm, name: norm}
    - {type: linear, name: wide, out_features: )",
                          width, R"(}
    - {type: tanh}
    - {type: linear, name: head, out_features: 3}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.001, no_decay: ["*.bias"], groups: [{match: ["head.*"], lr: 0.01}]}
checkpoint: {best: {metric: loss}}
train: {batch_size: 16, micro_batch_size: 2, steps: 6, clip_grad_norm: 1, ema_decay: 0.9, reproducible: true}
)"));
  }

  std::unique_ptr<Process> Start(int ranks, const std::string& more_arguments = "") {
    fs::remove_all("run");
    auto launcher = std::make_unique<Process>(
        Resume(ranks, absl::StrCat("--set train.steps=1e9", kShard, more_arguments)));
    AwaitGroup(0, ranks);
    return launcher;
  }

  static void Kill(const std::vector<int>& victims, int ranks_after) {
    const int64_t generation = Events("membership").back().at("generation");
    const std::vector<pid_t> pids = WorkerPids();
    for (const int signal : {SIGSTOP, SIGKILL}) {  // None may outlast another.
      for (const int rank : victims) kill(pids[rank], signal);
    }
    if (ranks_after > 0) AwaitGroup(generation, ranks_after);
  }

  // The farthest that the run has gone back.
  static double MostStepsRepeated() {
    const Floats steps = Field("step", "step");
    double most = 0;
    for (size_t i = 1; i < steps.size(); ++i) most = std::max(most, steps[i - 1] + 1 - steps[i]);
    return most;
  }
};

TEST_F(Sharding, AnyNumberOfRanksWritesTheBytesOfOneUnshardedRank) {
  WriteWideJob(600);
  for (const std::string precision : {"fp32", "bf16"}) {
    for (const int ranks : {2, 3, 5, 8}) {
      SCOPED_TRACE(absl::StrCat(ranks, " ranks in ", precision));
      fs::remove_all("run");
      const std::string job = "--set train.precision=" + precision;
      ResumeToEnd(ranks, job + kShard);
      ExpectUnbroken(job);
      EXPECT_TRUE(fs::exists(absl::StrCat("run/checkpoints/step-00000006/optimizer-00002-of-0000",
                                          ranks, ".safetensors")));
    }
  }
}

// On one machine the two sum in the same order.
TEST_F(Sharding, OutsideReproducibleModeItGivesWhatAllReduceGives) {
  WriteWideJob(600);
  for (const std::string communicator : {"host", "tcp"}) {
    const std::string job =
        "--set train.reproducible=false --set cluster.communicator=" + communicator;
    EXPECT_TRUE(Close(Train(3, job + kShard), Train(3, job), 0));
  }
}

TEST_F(Sharding, ACheckpointLoadsOnAnyNumberOfRanksShardedOrNot) {
  WriteWideJob(600);
  ResumeToEnd(3, absl::StrCat("--set train.steps=2", kShard));
  ResumeToEnd(2, "--set train.steps=3");
  ResumeToEnd(4, absl::StrCat("--set train.steps=5", kShard));
  ResumeToEnd(1, kShard);
  const Result alone = Lockstep("train job.yaml -n 1 --output alone");
  ASSERT_EQ(alone.code, 0) << alone.err;
  EXPECT_TRUE(ReadText("run/model.safetensors") == ReadText("alone/model.safetensors"));

  const std::string shard = "run/checkpoints/step-00000006/optimizer-00001-of-00001.safetensors";
  EXPECT_EQ(ParseArrays(ReadText(shard)).at("head.weight.exp_avg[0:1800]").values,
            ParseArrays(ReadText("alone/checkpoints/step-00000006/optimizer.safetensors"))
                .at("head.weight.exp_avg")
                .values);
  fs::remove(shard);
  EXPECT_THAT(ResumeToEnd(2, "--set train.steps=7"), HasSubstr("of-00001.safetensors is missing"));
}

TEST_F(Sharding, EachRankInTurnIsLostAndNothingElse) {
  const auto launcher = Start(4, " --set cluster.max_restarts=2");
  Kill({0}, 4);
  Kill({3}, 4);
  for (int ranks = 3; ranks >= 1; --ranks) Kill({0}, ranks);
  EXPECT_THAT(CheckpointNames(), ElementsAre());
  EXPECT_LE(MostStepsRepeated(), 1);
  StopAndExpectUnbroken(*launcher);
}

TEST_F(Sharding, IfBothOwnersAreLostTheJobGoesBackAndSaysSo) {
  const auto launcher = Start(4, " --set cluster.max_restarts=0");
  WaitUntil([] { return Field("step", "step").back() > 120; });
  Kill({0, 2}, 2);
  EXPECT_TRUE(Mentions(launcher->ErrorsSoFar(), {"both owners of a shard", "going on from step "}));
  StopAndExpectUnbroken(*launcher);
}

TEST_F(Sharding, TooFewSurvivorsSaveAndWaitForReplacementsOrStop) {
  const auto launcher = Start(3, " --set cluster.min_ranks=3 --set cluster.max_restarts=1");
  Kill({1}, 3);
  EXPECT_THAT(launcher->ErrorsSoFar(), HasSubstr("saves its state and waits for replacements"));
  EXPECT_EQ(CheckpointNames().size(), 1);
  Kill({0}, 0);
  EXPECT_EQ(launcher->Wait().code, 75);
  const auto reached = static_cast<int64_t>(Field("step", "step").back());
  const std::string longer = absl::StrCat("--set train.steps=", reached + 3);
  ResumeToEnd(2, longer);
  EXPECT_LE(MostStepsRepeated(), 1);
  ExpectUnbroken(longer);
}

// Each word lies in another array: the weights, their average, and the two moments.
TEST_F(Sharding, AFlippedBitInAShardIsFoundAndNeverSaved) {
  WriteWideJob(40);
  const std::string job = "--set checkpoint.every_steps=1 --set checkpoint.keep=10";
  ASSERT_EQ(Lockstep("train job.yaml -n 1 --output alone " + job).code, 0);
  const size_t words = fs::file_size("alone/model.safetensors") / sizeof(float);
  for (const size_t at : {size_t{0}, words, 2 * words, 3 * words}) {
    fs::remove_all("run");
    ResumeToEnd(2, absl::StrCat(job, kShard, " --drill flip-weight:rank=1,step=3,bit=0,at=", at));
    EXPECT_THAT(Faults(), ElementsAre("replica_mismatch roll_back [1]"));
    for (const std::string& name : CheckpointNames()) {
      const std::string path = "/checkpoints/" + name + "/model.safetensors";
      EXPECT_TRUE(ReadText("run" + path) == ReadText("alone" + path)) << name;
    }
    for (const char* later : {"4", "5", "6"})
      fs::remove_all(absl::StrCat("run/checkpoints/step-0000000", later));
    fs::remove("run/model.safetensors");
    ResumeToEnd(1, job);
    EXPECT_TRUE(ReadText("run/model.safetensors") == ReadText("alone/model.safetensors"));
  }
}

// Rank 0 sends the first shard's weights, so its twin notices before its own checksum does.
TEST_F(Sharding, MemoryThatKeepsFlippingAWeightIsNamedAndTheLastGoodStepSaved) {
  const Result result =
      Process(
          Resume(
              4,
              absl::StrCat(
                  kShard,
                  " --set checks.audit_every_steps=10 --drill flip-weight:rank=0,step=15,for=9")))
          .Wait();
  EXPECT_EQ(result.code, 1);
  EXPECT_TRUE(Mentions(result.err, {"memory of rank 0", "that memory is faulty"}));
  EXPECT_THAT(CheckpointNames(), ElementsAre("step-00000010"));
}

TEST_F(Sharding, TheRanksThatWaitInAStallPutTheirShardsTogether) {
  const auto launcher = Start(4,
                              " --set checks.stall_timeout=1s --set checks.audit_every_steps=10 "
                              "--drill slow:rank=3,ms=60000,step=15");
  WaitUntil([] { return Field("step", "step").back() == 14; });
  kill(launcher->pid(), SIGTERM);
  WaitUntil([] { return fs::exists("run/checkpoints/step-00000014"); });
  EXPECT_EQ(launcher->Wait().code, 75);
  ResumeToEnd(3, kShard);
  ExpectUnbroken("");
}

TEST_F(Sharding, ALinkThatFailsOnceCostsOneAttempt) {
  for (const char* drill : {"zero-link", "flip-link"}) {
    fs::remove_all("run");
    ResumeToEnd(3, absl::StrCat(kShard, " --drill ", drill, ":from=0,to=1,step=5,for=1"));
    EXPECT_THAT(Faults(), ElementsAre(HasSubstr("redo")));
    ExpectUnbroken("");
  }
}

TEST_F(Sharding, ASkippedStepLeavesTheShardsAsTheyWere) {
  const std::string job = "--set checks.on_nonfinite=skip --drill nan-gradient:rank=1,step=6";
  EXPECT_TRUE(Close(Train(3, job + kShard), Train(3, job), 0));
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
// The gradient and the gathered weights are in shared memory, so a rank's own is its shards and a
// constant.
TEST_F(Sharding, EachOf8RanksHoldsAtMost27PercentOfTheState) {
  const auto most_private_bytes = [&](int width) {
    WriteWideJob(width);
    const auto launcher =
        Start(8, " --set train.reproducible=false --set train.eval_every_steps=1e6");
    double most = 0;
    for (const pid_t pid : WorkerPids())
      most = std::max(most, 1024.0 * static_cast<double>(StatusField(pid, "RssAnon", 10)));
    return most;
  };
  constexpr double kStateBytes = 4.0 * sizeof(float) * 4096 * 4096;
  const double constant = most_private_bytes(8);
  const double share = (most_private_bytes(4096) - constant) / kStateBytes;
  std::cout << "the fullest rank holds " << 100 * share << "% of the state\n";
  EXPECT_GT(share, 0.24);
  EXPECT_LT(share, 0.27);
}
#endif

}  // namespace
}  // namespace lockstep::test
