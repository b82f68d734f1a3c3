// The run folders of a job on several machines.

#include <csignal>

#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class ClusterFolders : public Hosts {
 protected:
  void SetUp() override { Build(Network::kLoopback); }
};

TEST_F(ClusterFolders, ASecondJobIsRefusedEvenAfterTheKeeperIsLost) {
  const auto coordinator = StartCoordinator();
  const std::string train = "train job.yaml --resume --output run -n 1 --coordinator ";
  const std::string first = absl::StrCat(train, Address(), " --nodes 1:2", kEndless,
                                         " --set cluster.heartbeat_timeout=3s");
  Job job;
  job["a"] = Start("a", first);
  job["b"] = Start("b", first);
  AwaitGroup(0, 2);
  const auto expect_refusals = [&] {
    ExpectRefusal("train job.yaml --resume --output run", {"another job is running in run"});
    const Result other =
        Start("c", absl::StrCat(train, "127.0.0.1:", FreePort(), " --nodes 1"))->Wait();
    EXPECT_EQ(other.code, 2);
    EXPECT_THAT(other.err, HasSubstr("another job is running in run"));
  };
  expect_refusals();
  const int64_t generation = Generation();
  job.erase("a");
  AwaitGroup(generation, 1);
  expect_refusals();
  StopAndExpectUnbroken(*job["b"]);
}

TEST_F(ClusterFolders, AMachineThatWasAwayEndsWithTheJobsBestWeights) {
  // The loss falls, so an early evaluation has the highest.
  const std::string rule =
      " --set checkpoint.best.metric=loss --set checkpoint.best.mode=max"
      " --set train.eval_every_steps=2 --set optimizer.lr=1e-3";
  const auto coordinator = StartCoordinator();
  const std::string train =
      absl::StrCat("train job.yaml --resume -n 1 --nodes 1:2 --coordinator ", Address(), rule);
  Job job;
  job["a"] = Start("a", train + kEndless);
  WaitUntil([] { return Events("eval").size() > 10; });
  job["b"] = Start("b", train + kEndless);
  AwaitGroup(1, 2);
  kill(job["a"]->pid(), SIGTERM);
  EXPECT_EQ(job["a"]->Wait().code, 75);
  kill(job["b"]->pid(), SIGTERM);
  EXPECT_EQ(job["b"]->Wait().code, 75);
  EXPECT_TRUE(ReadText("run-b/best.safetensors") == ReadText("run/best.safetensors"));
}

TEST_F(ClusterFolders, MachinesWhoseSharedFolderIsDeletedStillSave) {
  Job job = StartAll(absl::StrCat("train job.yaml --output run", kEndless));
  AwaitGroup(0, 4);
  std::filesystem::remove_all("run");
  kill(job["a"]->pid(), SIGTERM);
  const Result result = job["a"]->Wait();
  EXPECT_EQ(result.code, 1);
  EXPECT_TRUE(Mentions(result.err, {"run has been deleted", "is saved in", "run.rescued-"}));
  EXPECT_EQ(job["b"]->Wait().code, 75);
}

}  // namespace
}  // namespace lockstep::test
