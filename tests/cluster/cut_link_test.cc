// The path between hosts b and c breaks, while both still reach the coordinator on a.

#include <csignal>

#include "absl/time/clock.h"
#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class CutLinks : public Hosts {
 protected:
  void SetUp() override { Build(Network::kNamespaces); }

  Job StartWatchful(const std::string& more = "") const {
    return StartAll(
        absl::StrCat("train job.yaml --set cluster.heartbeat_timeout=2s", kEndless, more));
  }

  void ExpectToGoOnWithoutC(Job& job) const {
    AwaitGroup(1, 3);
    EXPECT_THAT(Faults(), ElementsAre("cut_link reform [2,3]"));
    EXPECT_TRUE(
        Mentions(job["a"]->ErrorsSoFar(), {"link between b and c is cut", "c is left out"}));
    AwaitWords(*job["c"], "is cut, so this machine is left out for 12s");
    kill(job["c"]->pid(), SIGTERM);
    EXPECT_EQ(job.extract("c").mapped()->Wait().code, 75);
    Stop(job);
    ResumeAloneAndExpectUnbroken();
  }
};

TEST_F(CutLinks, AreNamedAndTheJobGoesOnWithoutOneEnd) {
  Job job = StartWatchful();
  AwaitGroup(0, 4);
  CutLink("b", "c");
  CutLink("c", "b");
  ExpectToGoOnWithoutC(job);
}

TEST_F(CutLinks, AreFoundInOneDirectionAndDuringSaves) {
  Job job = StartWatchful(" --set checkpoint.every_steps=1");
  AwaitGroup(0, 4);
  CutLink("b", "c");
  ExpectToGoOnWithoutC(job);
}

// Rank 3 sleeps for twice the timeout, so its peers have nothing under way when the link breaks.
TEST_F(CutLinks, AreFoundByARankThatOnlyReceives) {
  Job job = StartWatchful(" --drill slow:rank=3,ms=4000,step=3,for=1");
  WaitUntil([] { return LastStep() == 2; });
  absl::SleepFor(absl::Milliseconds(300));
  CutLink("c", "b");
  ExpectToGoOnWithoutC(job);
}

TEST_F(CutLinks, AreFoundWhileTheRanksConnect) {
  CutLink("b", "c");
  Job job = StartWatchful();
  AwaitWords(*job["a"], "rank 3 cannot connect to rank 2 at 10.77.0.2");
  ExpectToGoOnWithoutC(job);
}

TEST_F(CutLinks, DoNotKeepASignalFromSavingTheState) {
  Job job = StartWatchful();
  AwaitGroup(0, 4);
  CutLink("c", "b");
  const int64_t reached = LastStep();
  Stop(job);
  EXPECT_GE(SavedStep("run"), reached);
  ResumeAloneAndExpectUnbroken();
}

TEST_F(CutLinks, StopAndSaveAJobThatNeedsAllItsRanks) {
  Job job = StartWatchful(" --set cluster.min_ranks=4");
  AwaitGroup(0, 4);
  CutLink("b", "c");
  const Result result = job["a"]->Wait();
  EXPECT_EQ(result.code, 75);
  EXPECT_TRUE(Mentions(result.err, {"link between b and c is cut", "3 ranks left", "is saved"}));
  ResumeAloneAndExpectUnbroken();
}

// Each host then sees its links to the others cut, but no link is at fault.
TEST_F(CutLinks, AreNotBlamedForAnOutageOfTheWholeNetwork) {
  const auto coordinator = StartCoordinator("c");
  Job job;
  for (const char* host : {"a", "b"}) {
    job[host] = Start(host, absl::StrCat("train job.yaml --set cluster.heartbeat_timeout=2s",
                                         kEndless, " --nodes 2 --coordinator ", Address("c")));
  }
  AwaitGroup(0, 3);
  CutOff("c", *coordinator);
  CutOff("b", *job["b"]);
  WaitUntil([] { return Mentions(ReadText("run-b/logs/b/rank-0.log"), {"has had no answer"}); });
  Reconnect("b", *job["b"]);
  Reconnect("c", *coordinator);
  AwaitGroup(1, 3);
  EXPECT_THAT(Faults(), Not(testing::Contains(HasSubstr("cut_link"))));
}

}  // namespace
}  // namespace lockstep::test
