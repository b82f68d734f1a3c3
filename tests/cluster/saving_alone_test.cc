// Workers that hold the state, and have neither a group nor a coordinator.

#include <csignal>

#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class SavingAlone : public Hosts {
 protected:
  void SetUp() override { Build(Network::kLoopback); }

  // Kills host a, which serves the coordinator, with its workers.
  Job StartAndLoseA(const std::string& more = "") const {
    Job job = StartAll(absl::StrCat("train job.yaml", kEndless, more));
    AwaitGroup(0, 4);
    job.erase("a");
    return job;
  }
};

TEST_F(SavingAlone, FollowsASignalOnceTheCoordinatorsMachineIsLost) {
  Job job = StartAndLoseA();
  AwaitWords(*job["b"], "is away");
  for (const auto& [host, launcher] : job) kill(launcher->pid(), SIGTERM);
  for (const auto& [host, launcher] : job) {
    const Result result = launcher->Wait();
    EXPECT_EQ(result.code, 75);
    EXPECT_TRUE(Mentions(result.err, {"is away", "is saved in run-" + host}));
    EXPECT_EQ(SavedStep("run-" + host), LastStep("run-" + host));
  }
  std::filesystem::remove_all("run");
  const std::string length = absl::StrCat(" --set train.steps=", LastStep("run-b") + 3);
  EXPECT_THAT(RunAll("train job.yaml --resume" + length).err, HasSubstr("Resuming after step"));
  std::filesystem::remove_all("run");
  std::filesystem::rename(SavedStep("run-b") > 0 ? "run-b" : "run-c", "run");
  ExpectUnbroken(length);
}

TEST_F(SavingAlone, EndsTheWaitForTheCoordinatorInTheFolderOfALostKeeper) {
  Job job = StartAndLoseA(" --output run --set cluster.join_timeout=4s");
  const int64_t reached = LastStep();
  for (const auto& [host, launcher] : job) {
    const Result result = launcher->Wait();
    EXPECT_EQ(result.code, 75);
    EXPECT_TRUE(Mentions(result.err, {"cluster.join_timeout", "is saved in run/"}));
  }
  EXPECT_GE(SavedStep("run"), reached);
  ResumeAloneAndExpectUnbroken();
}

class SavingAloneInAPartition : public Hosts {
 protected:
  void SetUp() override { Build(Network::kNamespaces); }
};

// Host b keeps the folder until it is cut off, since a has a folder of its own.
TEST_F(SavingAloneInAPartition, LeavesASharedFolderToTheSideThatGoesOn) {
  const std::string train =
      absl::StrCat("train job.yaml --set cluster.heartbeat_timeout=2s", kEndless);
  Job job;
  job["a"] = Start("a", train + " --output run-a");
  for (const char* host : {"b", "c"}) job[host] = Start(host, train + " --output run");
  AwaitGroup(0, 4);
  CutOff("b", *job["b"]);
  kill(job["b"]->pid(), SIGTERM);
  AwaitGroup(1, 3);
  EXPECT_EQ(job.extract("b").mapped()->Wait().code, 75);
  EXPECT_THAT(Events("end"), testing::IsEmpty());
  const int64_t reached = LastStep();
  WaitUntil([&] { return LastStep() > reached; });
  Stop(job);
  EXPECT_GT(SavedStep("run"), reached);
  EXPECT_EQ(Events("end").size(), 1);
  ResumeAloneAndExpectUnbroken();
}

}  // namespace
}  // namespace lockstep::test
