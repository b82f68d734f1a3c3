// One job on several machines, started by hand.

#include <csignal>

#include "absl/strings/str_split.h"
#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWatchful = " --set cluster.heartbeat_timeout=3s";

class Machines : public OnEachNetwork {
 protected:
  // As Kubeflow would.
  std::unique_ptr<Process> StartTask(const std::string& host, int tasks,
                                     const std::string& arguments) const {
    const std::pair<std::string, std::string> first = absl::StrSplit(Address(), ':');
    Strings command = {"env",
                       absl::StrCat("PET_NODE_RANK=", host[0] - 'a'),
                       absl::StrCat("PET_NNODES=", tasks),
                       "PET_NPROC_PER_NODE=1",
                       "PET_MASTER_ADDR=" + first.first,
                       "PET_MASTER_PORT=" + first.second};
    for (const std::string& word : Command(arguments)) command.push_back(word);
    return std::make_unique<Process>(On(host, command));
  }
};

using AnyMachines = OnEitherNetwork;

std::string Endless(const std::string& more = "") {
  return absl::StrCat("train job.yaml", kEndless, more);
}

TEST_P(Machines, StartInAnyOrderAndGiveOneRanksFile) {
  Job job;
  job["c"] = Start("c", "train job.yaml");
  job["b"] = Start("b", "train job.yaml");
  AwaitWords(*job["c"], has_namespaces() ? "no answer from the coordinator at a:"
                                         : "2 of 3 machines have joined (b, c)");
  job["a"] = Start("a", "train job.yaml");
  EXPECT_THAT(ExpectAllExit(job, 0).err, HasSubstr("4 ranks of 3 machines"));
  ExpectUnbroken("");
  EXPECT_TRUE(ReadText("run-c/model.safetensors") == ReadText("run/model.safetensors"));
  Strings hosts;
  const Json group = Events("membership", "run-b").at(0);
  for (const Json& rank : group["ranks"]) hosts.push_back(rank["host"]);
  EXPECT_THAT(hosts, ElementsAre("a", "a", "b", "c"));
  EXPECT_THAT(Faults(), ElementsAre());
  for (const auto& [path, text] : FolderContents("run")) {
    EXPECT_THAT(text, Not(HasSubstr(kToken))) << path;
    EXPECT_THAT(path, testing::AnyOf("run/.lock", Not(HasSubstr("/."))));
  }
  fs::remove_all("run");
  EXPECT_THAT(RunAll("train job.yaml --resume").err, HasSubstr("run on b has already finished"));
}

TEST_P(Machines, OneThatIsCutOffIsLeftBehindAndComesBack) {
  Job job = StartAll(Endless(kWatchful));
  AwaitGroup(0, 4);
  CutOff("c", *job["c"]);
  AwaitGroup(1, 3);
  EXPECT_THAT(Faults(), ElementsAre("rank_lost reform [3]"));
  AwaitWords(*job["a"], "machine c (rank 3) has not been heard for 3s");
  Reconnect("c", *job["c"]);
  AwaitGroup(2, 4);
  FinishAndExpectUnbroken(job);
}

TEST_P(Machines, OneThatIsCutOffIsOneFaultThoughItsWorkerFellSilentEarlier) {
  Job job = StartAll(Endless(kWatchful));
  AwaitGroup(0, 4);
  kill(WorkerPids().at(3), SIGSTOP);
  absl::SleepFor(absl::Milliseconds(600));
  CutOff("c", *job["c"]);
  AwaitWords(*job["a"], "machine c (rank 3) has not been heard for 3s");
  Reconnect("c", *job["c"]);
  AwaitGroup(2, 4);
  EXPECT_THAT(Faults(), ElementsAre("rank_lost reform [3]"));
  FinishAndExpectUnbroken(job);
}

// As when the worker is the first to hear that the machine was dropped.
TEST_P(Machines, OneThatIsCutOffComesBackThoughItsWorkerEndsFirst) {
  Job job = StartAll(Endless(kWatchful));
  AwaitGroup(0, 4);
  const pid_t worker = WorkerPids().at(3);
  CutOff("c", *job["c"]);
  AwaitGroup(1, 3);
  if (has_namespaces()) AwaitWords(*job["c"], "is away");
  kill(worker, SIGKILL);
  absl::SleepFor(absl::Milliseconds(300));
  Reconnect("c", *job["c"]);
  AwaitGroup(2, 4);
  FinishAndExpectUnbroken(job);
}

TEST_F(AnyMachines, JoinAndLeaveARunningJob) {
  const std::string train = Endless(" --nodes 2:3");
  Job job;
  for (const char* host : {"a", "b"}) job[host] = Start(host, train);
  AwaitGroup(0, 3);
  job["c"] = Start("c", train);
  AwaitGroup(1, 4);
  kill(job["b"]->pid(), SIGTERM);
  const Result left = job.extract("b").mapped()->Wait();
  EXPECT_EQ(left.code, 75);
  EXPECT_THAT(left.err, HasSubstr("left the job on SIGTERM"));
  AwaitGroup(2, 3);
  EXPECT_THAT(Faults(), ElementsAre());

  kill(job["c"]->pid(), SIGTERM);
  AwaitWords(*job["a"], "on fewer machines than the 2 of --nodes");
  FinishAndExpectUnbroken(job);
}

TEST_F(AnyMachines, TrainAndSaveWhileTheCoordinatorIsDeadAndRegisterWhenItIsBack) {
  auto coordinator = StartCoordinator();
  Job job = StartAll(Endless(" --set checkpoint.every_steps=20"));
  AwaitGroup(0, 4);
  coordinator.reset();
  AwaitWords(*job["b"], "is away; training goes on");
  const int64_t later = (LastStep() / 20 + 4) * 20;
  WaitUntil([&] {
    return !CheckpointNames().empty() &&
           CheckpointNames().back() >= absl::StrFormat("step-%08d", later);
  });

  coordinator = StartCoordinator();
  AwaitGroup(1, 4);
  kill(WorkerPids().at(2), SIGKILL);  // The new one is in charge.
  AwaitWords(*job["a"], "starting a replacement");
  AwaitGroup(2, 4);
  FinishAndExpectUnbroken(job);
}

TEST_F(AnyMachines, FinishWithoutTheCoordinator) {
  auto coordinator = StartCoordinator();
  Job job = StartAll("train job.yaml --set train.steps=60 --drill slow:rank=0,ms=9");
  AwaitGroup(0, 4);
  coordinator.reset();
  ExpectAllExit(job, 0);
  ExpectUnbroken(" --set train.steps=60");
}

TEST_P(Machines, ARestartedCoordinatorGoesOnOnlyWithMostOfTheGroup) {
  auto coordinator = StartCoordinator("b");
  Job job = StartAll(Endless(absl::StrCat(kWatchful, " --coordinator ", Address("b"))));
  AwaitGroup(0, 4);
  coordinator.reset();
  CutOff("a", *job["a"]);  // Half of the ranks, and the lowest.
  coordinator = StartCoordinator("b");
  AwaitWords(*job["b"], "a (ranks 0, 1) of the last group has not come back, without which");
  absl::SleepFor(absl::Seconds(4));
  EXPECT_EQ(Events("membership", "run-b").size(), 1);
  Reconnect("a", *job["a"]);
  AwaitGroup(1, 4);

  coordinator.reset();
  job.erase("c");
  coordinator = StartCoordinator("b");
  AwaitGroup(2, 3);
  EXPECT_THAT(Faults(), testing::Contains("rank_lost reform [3]"));
  Stop(job);
  coordinator.reset();
  FinishAndExpectUnbroken(job);
}

TEST_P(Machines, ACoordinatorThatIsCutOffFromAllEndsNothing) {
  const auto coordinator = StartCoordinator("c");
  Job job;
  for (const char* host : {"a", "b"})
    job[host] =
        Start(host, Endless(absl::StrCat(kWatchful, " --nodes 2 --coordinator ", Address("c"))));
  AwaitGroup(0, 3);
  CutOff("c", *coordinator);
  for (const char* host : {"a", "b"}) AwaitWords(*job[host], "is away");
  Reconnect("c", *coordinator);
  // Only through the coordinator does a learn which machine got the signal.
  for (const char* host : {"a", "b"}) AwaitWords(*job[host], "the coordinator is back");
  const int64_t step = LastStep();
  WaitUntil([&] { return LastStep() > step + 20; });
  kill(job["b"]->pid(), SIGTERM);
  EXPECT_THAT(ExpectAllExit(job, 75).err, HasSubstr("stopped by SIGTERM on b"));
}

TEST_F(AnyMachines, TheOneThatServesTheCoordinatorMayBeKilledAndStartedAgain) {
  const std::string train = Endless(" --resume");
  Job job = StartAll(train);
  AwaitGroup(0, 4);
  job.erase("a");
  AwaitWords(*job["b"], "is away");
  const int64_t reached = LastStep("run-b");
  fs::remove_all("run");
  job["a"] = Start("a", train);
  AwaitGroup(1, 4);
  EXPECT_GT(Field("step", "step").front(), reached);
  kill(job["a"]->pid(), SIGTERM);
  ExpectAllExit(job, 75);
  fs::remove_all("run");
  fs::rename("run-b", "run");
  FinishAndExpectUnbroken(job);
}

TEST_F(AnyMachines, ResumeFromTheNewestCheckpointThatAnyHolds) {
  ASSERT_EQ(Lockstep("train job.yaml -n 1 --output run --set train.steps=7").code, 0);
  fs::copy("run", "run-c", fs::copy_options::recursive);
  ASSERT_EQ(Lockstep("train job.yaml --resume -n 1 --output run-c --set train.steps=13").code, 0);
  EXPECT_THAT(RunAll("train job.yaml --resume").err,
              HasSubstr("Resuming after step 13 from the checkpoint on c"));
  EXPECT_EQ(Events("step", "run-b").front()["step"], 14);
  fs::remove_all("run");
  fs::rename("run-c", "run");
  ExpectUnbroken("");
}

TEST_P(Machines, ShareOneFolderWhichAnotherKeepsWhenItsKeeperIsLost) {
  const std::string train = Endless(absl::StrCat(
      kWatchful, " --output run --set checkpoint.every_steps=50 --coordinator ", Address("c")));
  const auto coordinator = StartCoordinator("c");
  Job job = StartAll(train);
  AwaitGroup(0, 4);
  AwaitWords(*job["b"], "a keeps run");
  job.erase("a");
  AwaitGroup(1, 2);
  job["a"] = Start("a", train);
  AwaitGroup(2, 4);
  kill(job["c"]->pid(), SIGTERM);
  ExpectAllExit(job, 75);
  EXPECT_EQ(Events("end").size(), 1);
  EXPECT_FALSE(fs::exists("run/.machines"));
  EXPECT_TRUE(fs::exists("run/logs/c/rank-0.log"));

  const std::string length = absl::StrCat(" --set train.steps=", LastStep() + 3);
  RunAll(absl::StrCat("train job.yaml --resume --output run --coordinator ", Address("c"), length));
  ExpectUnbroken(length);
}

TEST_F(AnyMachines, DoctorBenchAndEvalSpanThem) {
  const Json sound = Json::parse(RunAll("doctor --json").out);
  EXPECT_EQ(sound["links"].size(), 2 * 4 * 3);
  EXPECT_EQ(sound["links"][2]["to_host"], "c");
  Job job = StartAll("doctor --drill zero-link:from=1,to=3");
  EXPECT_TRUE(Mentions(ExpectAllExit(job, 1).out,
                       {"bad: from rank 1 (cpu) to rank 3 (cpu)", "ranks 0, 1"}));

  const std::string out = RunAll("bench all_reduce -b 4M -e 4M --iters 2 --json").out;
  EXPECT_EQ(Json::parse(out)["wrong"], 0);

  Train(1);
  EXPECT_EQ(RunAll("eval run --json").out, Lockstep("eval run --json -n 1").out);
}

TEST_F(AnyMachines, EveryAlgorithmTrainsAsOneRankDoes) {
  WriteClassifier(40);
  const std::string wide = " --set model.layers.0.out_features=9000";
  const Arrays expected = Train(1, wide);
  for (const char* algorithm : {"auto", "hierarchical", "ring", "one_device"}) {
    RunAll(absl::StrCat("train job.yaml --overwrite --set cluster.algorithm=", algorithm, wide));
    EXPECT_TRUE(Close(ParseArrays(ReadText("run-b/model.safetensors")), expected, 1e-4))
        << algorithm;
  }
}

TEST_F(AnyMachines, OtherSettingsOrDataAreRefusedByNameButNotOtherPathsOrOrder) {
  Job job;
  job["a"] = Start("a", "train job.yaml --nodes 2");
  const auto refusal = [&](const std::string& arguments) {
    const Result result = Start("b", absl::StrCat("train job.yaml --nodes 2 ", arguments))->Wait();
    EXPECT_EQ(result.code, 2) << result.err;
    return result.err;
  };
  EXPECT_THAT(refusal("--set optimizer.lr=0.02"),
              HasSubstr("optimizer.lr is 0.02 on b but 0.01 on a"));
  EXPECT_THAT(refusal("--set train.clip_grad_norm=null"),
              HasSubstr("train.clip_grad_norm is not set on b"));
  auto random = SeededRandom();
  WriteNpy("other.npy", Array::Below({215}, 5, random));
  EXPECT_TRUE(
      Mentions(refusal("--set data.train.targets=other.npy"),
               {"data.train.targets", "other.npy on b has other contents than", "y.npy on a"}));
  EXPECT_FALSE(fs::exists("run-b"));
  AwaitWords(*job["a"], "b was refused");

  fs::create_directory("mount");
  fs::copy("x.npy", "mount/inputs.npy");
  WriteText("mount/job.yaml",
            "# The same.\noptimizer: {lr: 1e-2, type: adamw}\nextends: ../job.yaml\ndata: {train: "
            "{inputs: mount/inputs.npy}}\n");
  job["b"] = Start("b", "train mount/job.yaml --nodes 2");
  ExpectAllExit(job, 0);
  ExpectUnbroken("");
}

TEST_F(AnyMachines, CheckpointsOfDifferentRunsAreRefused) {
  for (const char* folder : {"run", "run-b"})
    ASSERT_EQ(
        Lockstep(absl::StrCat("train job.yaml -n 1 --set train.steps=3 --output ", folder)).code,
        0);
  const auto first = Start("a", "train job.yaml --resume");
  AwaitWords(*first, "1 of 3");
  EXPECT_THAT(Start("b", "train job.yaml --resume")->Wait().err,
              HasSubstr("on b holds another run than the one on a"));
}

TEST_P(Machines, TheWaitEndsWithWhoIsMissing) {
  Job job;
  for (const char* host : {"a", "c"})
    job[host] = StartTask(host, 3, "train job.yaml --set cluster.join_timeout=5s");
  EXPECT_THAT(ExpectAllExit(job, 1).err,
              testing::ContainsRegex("gave up after 5s .* of 3 tasks .*; task 1 is missing"));
}

TEST_P(Machines, ThoseThatStartBeforeTheCoordinatorCanBeFoundSaySoAndTryAgain) {
  if (has_namespaces()) SetResolves("a", false);
  Job job;
  job["b"] = StartTask("b", 2, "train job.yaml --output run");
  AwaitWords(*job["b"],
             has_namespaces() ? "the name a does not resolve" : "no answer from the coordinator");
  AwaitWords(*job["b"], "; trying again");
  job["a"] = StartTask("a", 2, "train job.yaml --output run");
  if (has_namespaces()) SetResolves("a", true);
  ExpectAllExit(job, 0);
  ExpectUnbroken("");
}

INSTANTIATE_TEST_SUITE_P(All, Machines, testing::Values(Network::kLoopback, Network::kNamespaces),
                         NameOf);

// Orders of events that need no real network.
class Arrivals : public Hosts {
 protected:
  void SetUp() override { Build(Network::kLoopback); }
};

TEST_F(Arrivals, OneCoordinatorServesAKilledJobAgainAndThenAnotherThoughASpareWaited) {
  const auto coordinator = StartCoordinator();
  const std::string train = Endless(absl::StrCat(kWatchful, " --resume"));
  Job job = StartAll(train);
  AwaitGroup(0, 4);
  job.clear();
  fs::remove_all("run");
  job = StartAll(train);
  AwaitGroup(0, 4);
  const auto spare = Start("d", train);
  AwaitWords(*spare, "has no room");
  Stop(job);
  EXPECT_THAT(spare->Wait().err, HasSubstr("the job has ended without this machine"));
  RunAll("train job.yaml --overwrite");
  ExpectUnbroken("");
}

TEST_F(Arrivals, ASpareStartsNoSecondJobAtARestartedCoordinator) {
  auto coordinator = StartCoordinator();
  Job job;
  job["a"] = Start("a", Endless(" --nodes 1"));
  AwaitGroup(0, 2);
  const auto spare = Start("b", Endless(" --nodes 1"));
  AwaitWords(*spare, "has no room");
  CutOff("a", *job["a"]);
  coordinator.reset();
  coordinator = StartCoordinator();
  AwaitWords(*spare, "no other machine of this job has come back");
  Reconnect("a", *job["a"]);
  AwaitGroup(1, 2);
  EXPECT_FALSE(fs::exists("run-b"));
}

TEST_F(Arrivals, ALatecomersCheckpointsFromAnAbandonedFutureAreSetAside) {
  ASSERT_EQ(Lockstep("train job.yaml -n 1 --output run").code, 0);
  fs::copy("run", "run-b", fs::copy_options::recursive);
  ASSERT_EQ(Lockstep("train run-b -n 1 --resume --set train.steps=3000").code, 0);
  const std::string train = Endless(" --resume --nodes 1:2 --drill slow:rank=0,ms=50");
  Job job;
  job["a"] = Start("a", train);
  WaitUntil([] { return LastStep() > 25; });
  job["b"] = Start("b", train);
  AwaitWords(*job["b"], "step-00003000 is ahead of the job");
  Stop(job);
  EXPECT_FALSE(fs::exists("run-b/checkpoints/step-00003000"));
  EXPECT_TRUE(fs::exists("run-b/checkpoints/" + CheckpointNames().back()));
}

TEST_F(Arrivals, ARestartedServerWithAnotherRunsFolderIsRefused) {
  ASSERT_EQ(Lockstep("train job.yaml -n 1 --output other").code, 0);
  const auto before = FolderContents("other");
  Job job = StartAll(Endless());
  AwaitGroup(0, 4);
  job.erase("a");
  EXPECT_THAT(Start("a", Endless(" --resume --output other"))->Wait().err,
              HasSubstr("holds another run"));
  EXPECT_TRUE(FolderContents("other") == before);
}

TEST_F(Arrivals, OneThatLeavesBeforeTheFirstGroupIsAFault) {
  ASSERT_EQ(Lockstep("train job.yaml -n 1 --output run-b").code, 0);
  fs::create_directory("run-b/.machines");  // As after a kill, so the refusal comes late.
  Job job = StartAll("train job.yaml");
  EXPECT_EQ(job.extract("b").mapped()->Wait().code, 2);
  EXPECT_THAT(ExpectAllExit(job, 0).err, HasSubstr("machine b has left"));
}

TEST_F(Arrivals, NobodyClaimsAModelThatTheKeeperCouldNotSave) {
  SetVariable("LOCKSTEP_SAVE_TIMEOUT", "0.1");
  Job job = StartAll("train job.yaml --output run --set train.steps=60 --drill slow:rank=0,ms=20");
  AwaitGroup(0, 4);
  fs::create_directories("run/model.safetensors/in the way");
  ExpectAllExit(job, 1);
}

TEST_F(Arrivals, OneThatHoldsTheFinishedRunSucceedsAlone) {
  Train(1);
  const Result result = Start("a", "train job.yaml --resume --set cluster.join_timeout=1s")->Wait();
  EXPECT_EQ(result.code, 0);
  EXPECT_THAT(result.err, HasSubstr("has already finished"));
}

}  // namespace
}  // namespace lockstep::test
