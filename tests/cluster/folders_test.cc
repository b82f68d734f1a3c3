// The run folders of a job on several machines.

#include <unistd.h>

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

TEST_F(ClusterFolders, AnotherUserIsToldThatTheJobRunsAndCanReadNoToken) {
  if (geteuid() != 0) GTEST_SKIP() << "acting as another user needs root";
  unsetenv("LOCKSTEP_TOKEN");
  const auto launcher = StartEndless(1);
  // The run becomes another user's, and root without its capabilities is a user like any other.
  ASSERT_EQ(Process({"chown", "-R", "65534:65534", "run"}).Wait().code, 0);
  const auto as_other = [&](Strings command) {
    command.insert(command.begin(), {"setpriv", "--bounding-set=-all", "--inh-caps=-all"});
    return Process(command).Wait();
  };
  if (as_other(Command("--help")).code != 0) GTEST_SKIP() << "setpriv cannot drop capabilities";
  EXPECT_TRUE(Mentions(as_other(Command("status run")).out,
                       {"A job is running in run", "it made step ", "Only its owner"}));
  const std::string contact = ReadText("run/.coordinator");
  const std::string token = contact.substr(contact.find('\n') + 1, 16);
  ASSERT_EQ(token.size(), 16);
  EXPECT_EQ(as_other({"grep", "-rlsF", "-e", token, "run"}).out, "");
  kill(launcher->pid(), SIGKILL);
  launcher->Wait();
  EXPECT_THAT(as_other(Command("status run")).out, HasSubstr("its last was killed"));
  std::filesystem::permissions("run", std::filesystem::perms::owner_all);
  EXPECT_THAT(as_other(Command("status run")).err, HasSubstr("Permission denied"));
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
