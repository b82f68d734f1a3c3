// Sharded jobs on several machines. By default host a has 2 ranks, and b and c have 1 each.

#include <csignal>

#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class ShardedCluster : public OnEitherNetwork {
 protected:
  static constexpr const char* kTrain = "train job.yaml --resume --set train.shard=true";
};

TEST_F(ShardedCluster, EverySeparateFolderGetsAllTheShards) {
  const std::string best = " --set checkpoint.best.metric=loss";
  RunAll(kTrain + best);
  ExpectUnbroken(best);
  const std::string last = "/checkpoints/step-00000025/";
  for (const std::string folder : {"run-b", "run-c"}) {
    for (const std::string& file :
         {last + "optimizer-00001-of-00004.safetensors",
          last + "optimizer-00004-of-00004.safetensors", std::string("/model.safetensors"),
          std::string("/best.safetensors")}) {
      EXPECT_TRUE(ReadText(folder + file) == ReadText("run" + file)) << folder << file;
    }
  }
  fs::remove_all("run");
  fs::rename("run-c", "run");
  const std::string longer = best + " --set train.steps=30";
  ResumeToEnd(3, longer);
  ASSERT_EQ(Lockstep("train job.yaml -n 1 --output alone" + longer).code, 0);
  EXPECT_TRUE(ReadText("run/model.safetensors") == ReadText("alone/model.safetensors"));
}

TEST_F(ShardedCluster, AWholeMachineIsLostAndNothingElse) {
  const auto coordinator = StartCoordinator("c");
  const std::string train =
      absl::StrCat(kTrain, kEndless, " --output run --nodes 1:3 -n 2 --coordinator ", Address("c"));
  Job job;
  for (const char* host : {"a", "b"}) job[host] = Start(host, train);
  AwaitGroup(0, 4);
  for (const auto& [lost, fresh] : {std::pair{"a", "c"}, {"b", "a"}}) {
    const int64_t generation = Generation();
    job.erase(lost);
    AwaitGroup(generation, 2);
    job[fresh] = Start(fresh, train);
    AwaitGroup(generation, 4);
  }
  const Floats steps = Field("step", "step");
  for (size_t i = 1; i < steps.size(); ++i) ASSERT_GE(steps[i], steps[i - 1]);
  EXPECT_THAT(CheckpointNames(), ElementsAre());
  Stop(job);
  ResumeAloneAndExpectUnbroken();
}

TEST_F(ShardedCluster, IfTwoOfThreeMachinesAreLostTheThirdGoesBackToTheCheckpoint) {
  const std::string saves = " --set checkpoint.every_steps=50";
  Job job;
  const std::string train = absl::StrCat(kTrain, kEndless, saves, " -n 1 --nodes 1:3");
  job["a"] = Start("a", train);
  AwaitGroup(0, 1);
  for (const char* host : {"b", "c"}) job[host] = Start(host, train);
  AwaitGroup(0, 3);
  const int64_t joined = LastStep();
  WaitUntil([&] { return SavedStep("run") > joined; });
  const int64_t generation = Generation();
  for (const char* host : {"b", "c"}) {
    for (const pid_t worker : ChildrenOf(job[host]->pid())) kill(worker, SIGSTOP);
  }
  for (const char* host : {"b", "c"}) job.erase(host);
  AwaitGroup(generation, 1);
  EXPECT_TRUE(
      Mentions(job["a"]->ErrorsSoFar(), {"both owners of a shard", "with the last checkpoint"}));
  Stop(job);
  ResumeAloneAndExpectUnbroken(saves);
}

// Without a coordinator no group forms. Host a has every shard, and b and c have half of them each.
TEST_F(ShardedCluster, AMachineSavesAloneIfItHasAllTheShardsAndElseSaysSo) {
  auto coordinator = StartCoordinator();
  Job job = StartAll(absl::StrCat(kTrain, kEndless, " --coordinator ", Address()));
  AwaitGroup(0, 4);
  WaitUntil([] { return LastStep("run-b") > 3; });
  coordinator.reset();
  job.erase("c");
  AwaitWords(*job["a"], "is away");
  for (const auto& [host, launcher] : job) kill(launcher->pid(), SIGTERM);
  EXPECT_THAT(job["b"]->Wait().err,
              HasSubstr("could not be saved, as this machine lacks some shards"));
  EXPECT_EQ(job["a"]->Wait().code, 75);
  EXPECT_GE(SavedStep("run"), LastStep() - 1);
  ResumeAloneAndExpectUnbroken();
}

TEST_F(ShardedCluster, AllMachinesShardIfOneHasTo) {
  auto random = SeededRandom();
  WriteJob(Array::Normal({8, 2000}, random), Array::Below({8}, 5, random), R"(
model: {layers: [{type: linear, out_features: 4000}, {type: linear, out_features: 5}]}
loss: {type: cross_entropy}
optimizer: {type: adamw}
train: {batch_size: 8, micro_batch_size: 1, steps: 1, reproducible: true, precision: bf16}
)");
  const Json plain = Json::parse(Lockstep("check job.yaml -n 1 --json").out);
  const std::string train = "train job.yaml --nodes 2 -n ";
  Job job;
  job["a"] = Start("a", train + "3");
  LimitMemory(0.95 *
              (plain.at("device_bytes").get<double>() + plain.at("host_bytes").get<double>()));
  job["b"] = Start("b", train + "1");
  EXPECT_THAT(ExpectAllExit(job, 0).err, HasSubstr("as it would not fit on another machine"));
  // Two shards would keep all twins apart, but host b has no room for all of the state.
  EXPECT_FALSE(fs::exists("run-b/checkpoints/step-00000001/optimizer-00001-of-00002.safetensors"));
  EXPECT_FALSE(fs::exists("run-b/checkpoints/step-00000001/optimizer.safetensors"));
  EXPECT_TRUE(ReadText("run/model.safetensors") == ReadText("run-b/model.safetensors"));
}

TEST_F(ShardedCluster, SumsOverTheNetworkGiveWhatOneMachineGives) {
  const std::string job =
      " --set train.reproducible=false --set train.steps=5 --set "
      "optimizer={type:\tsgd,lr:\t0.1,momentum:\t0.9}";
  const Arrays alone = Train(1, job);
  for (const char* ranks : {"", " -n 1"}) {
    for (const char* folder : {"run", "run-b", "run-c"}) fs::remove_all(folder);
    RunAll(absl::StrCat(kTrain, job, ranks));
    EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")), alone, 1e-5));
  }
}

}  // namespace
}  // namespace lockstep::test
