// Machines that go on from a run's weights must read their data by the same record.

#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class RecordOnMachines : public Hosts {
 protected:
  void SetUp() override { Build(Network::kLoopback); }
};

TEST_F(RecordOnMachines, AllNeedTheRunsRecordAndThenHoldOutTheSameSamples) {
  const std::string job =
      "train job.yaml --set data.eval.split=0.2 --set train.steps=2 --set data.normalize=auto";
  ASSERT_EQ(Lockstep(job + " -n 1 --output first").code, 0);
  std::filesystem::copy_file("first/model.safetensors", "copy.safetensors");
  const auto start = [&](const std::string& host, const std::string& more) {
    return Start(host,
                 absl::StrCat(job, " --nodes 2 -n 1 --set seed=7 --set model.weights=", more));
  };
  Job machines;
  machines["a"] = start("a", "first/model.safetensors");
  AwaitWords(*machines["a"], "1 of 2 machines");
  const Result refused = start("b", "copy.safetensors")->Wait();
  EXPECT_EQ(refused.code, 2);
  EXPECT_THAT(refused.err, HasSubstr("without a run's data.json"));
  machines["b"] = start("b", "first/model.safetensors");
  ExpectAllExit(machines, 0);
  const std::string record = ReadText("run/data.json");
  EXPECT_EQ(ReadText("run-b/data.json"), record);
  EXPECT_EQ(Json::parse(record).at("held_out"),
            Json::parse(ReadText("first/data.json")).at("held_out"));

  // A machine without the run's folder arrives at the record that the other reads there.
  std::filesystem::remove_all("run-b");
  for (const char* host : {"a", "b"}) {
    machines[host] = start(host, "first/model.safetensors --resume --set train.steps=3");
  }
  ExpectAllExit(machines, 0);
  EXPECT_EQ(ReadText("run-b/data.json"), record);
}

// This run's two targets share one std, where a new run would measure one for each.
TEST_F(RecordOnMachines, OneWithAnEmptyFolderFollowsAVersion1Run) {
  CopyFixture("two_targets_v1");
  Job machines;
  for (const char* host : {"a", "b"}) {
    machines[host] = Start(host, "train job.yaml --nodes 2 -n 1 --resume --set train.steps=8");
  }
  ExpectAllExit(machines, 0);
  EXPECT_EQ(ReadText("run-b/data.json"), ReadText("run/data.json"));
  EXPECT_TRUE(Close(ParseArrays(ReadText("run-b/model.safetensors")),
                    ParseArrays(ReadText("expected/step-8.safetensors")), 1e-4));
}

TEST_F(RecordOnMachines, ALastSigmoidIsRefusedOnlyIfNoMachineHasACheckpoint) {
  CopyFixture("sigmoid_v1");
  std::filesystem::copy_file("run/job.yaml", "old.yaml");
  const auto run = [&](const std::string& more, int code) {
    Job machines;
    for (const char* host : {"a", "b"})
      machines[host] = Start(host, "train old.yaml --nodes 2 -n 1 --resume " + more);
    return ExpectAllExit(machines, code);
  };
  EXPECT_THAT(run("--output new", 2).err, HasSubstr("remove that layer"));
  run("--set train.steps=4", 0);
  EXPECT_TRUE(Close(ParseArrays(ReadText("run-b/model.safetensors")),
                    ParseArrays(ReadText("step-4.safetensors")), 1e-4));
}

}  // namespace
}  // namespace lockstep::test
