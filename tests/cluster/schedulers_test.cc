// Jobs that a scheduler starts, with no flag for ranks or addresses.

#include <csignal>

#include "absl/strings/substitute.h"
#include "tests/cluster/hosts.h"
#include "tests/cluster/words.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Schedulers : public OnEachNetwork {
 protected:
  // In namespaces, it starts a daemon on each host as it would by ssh.
  Strings Mpirun(int processes) const {
    const Strings mpirun = {Tool("mpirun"),
                            "--allow-run-as-root",
                            "--oversubscribe",
                            "--bind-to",
                            "none",
                            "--mca",
                            "pml",
                            "ob1",
                            "-n",
                            absl::StrCat(processes)};
    if (!has_namespaces()) return mpirun + Words("--mca btl self,sm");
    std::string agent = "#!/bin/sh\nhost=$1; shift\ncase $host in\n";
    for (const char* host : {"a", "b", "c"})
      absl::StrAppend(&agent, host, ") exec ", absl::StrJoin(On(host, {"sh -c \"$*\""}), " "),
                      ";;\n");
    WriteText("agent", agent + "esac\n");
    fs::permissions("agent", fs::perms::owner_all);
    return On("c", mpirun + Strings{"--prtemca", "plm_ssh_agent", fs::absolute("agent")} +
                       Words("--prtemca oob_tcp_if_include eth0 --mca btl self,sm,tcp --mca "
                             "btl_tcp_if_include eth0 --host a:2,b:1 -x LOCKSTEP_TOKEN"));
  }

  void AwaitFreeFolder() const {
    WaitUntil([&] { return Lockstep("status run").out.starts_with("No job is running"); });
  }

  // On one host, auto has shared memory.
  std::string UseMpi() const { return has_namespaces() ? "" : " --set cluster.communicator=mpi"; }
};

TEST_P(Schedulers, TorchrunsVariables) {
  const int port = FreePort();
  Job job;
  for (int rank = 0; rank < 3; ++rank) {
    const std::string variables = absl::Substitute(
        "env RANK=$0 WORLD_SIZE=3 LOCAL_RANK=$1 LOCAL_WORLD_SIZE=$2 MASTER_ADDR=$3 MASTER_PORT=$4",
        rank, rank % 2, rank < 2 ? 2 : 1, has_namespaces() ? "a" : "localhost", port - 1);
    job[rank == 0 ? "a" : absl::StrCat(rank)] = std::make_unique<Process>(
        On(rank < 2 ? "a" : "b", Words(variables) + Command("train job.yaml --output run")));
  }
  const Result second = job.extract("1").mapped()->Wait();
  EXPECT_EQ(second.code, 0);
  EXPECT_EQ(second.out, "");
  EXPECT_THAT(second.err, Not(HasSubstr("Training")));
  EXPECT_THAT(ExpectAllExit(job, 0).err, HasSubstr("3 ranks of 3 tasks"));
  ExpectUnbroken("");
  EXPECT_EQ(Events("step").size(), 25);
}

TEST_P(Schedulers, AnIndexedJobsPods) {
  WriteText("token", kToken);
  Job job;
  for (const std::string host : {"a", "b"}) {
    const int index = host[0] - 'a';
    // As Kubernetes names a pod, or else with the address spelt out.
    const std::string place = has_namespaces()
                                  ? absl::StrCat("LOCKSTEP_HOST_NAME=job-", index, ".pods")
                                  : "LOCKSTEP_COORDINATOR=" + Address();
    const std::string variables = absl::StrCat(
        "env -u LOCKSTEP_TOKEN LOCKSTEP_TOKEN_FILE=token LOCKSTEP_NODES=2 JOB_COMPLETION_INDEX=",
        index, " ", place);
    job[host] = std::make_unique<Process>(
        On(host, Words(variables) + Command("train job.yaml --output run --resume")));
  }
  EXPECT_THAT(ExpectAllExit(job, 0).err, HasSubstr("of 2 tasks"));
  ExpectUnbroken("");
}

TEST_P(Schedulers, Mpirun) {
  const Result result =
      Process(Mpirun(3) + Command("train job.yaml --output run" + UseMpi())).Wait();
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_EQ(CountOf("MPI cannot replace a rank", result.err), 1);
  EXPECT_EQ(Events("membership").at(0)["communicator"], "mpi");
  EXPECT_EQ(Events("membership").at(0)["ranks"][2]["host"] == "b", has_namespaces());
  ExpectUnbroken("");
}

// mpirun fails a task that has asked PMIx something, and exits without taking leave.
TEST_P(Schedulers, MpirunWithAnotherCommunicator) {
  const Result result =
      Process(Mpirun(3) + Command("train job.yaml --output run --set cluster.communicator=host"))
          .Wait();
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_EQ(Events("membership").at(0)["communicator"], "host");
}

// Such a daemon takes a PMIx client that leaves for one that died, and lets MPI_Init hang.
TEST_P(Schedulers, MpiStartsUnderDaemonsThatAreSlow) {
  if (!has_namespaces()) GTEST_SKIP() << "on one host, mpirun starts no daemon";
  // LD_PRELOAD splits at spaces.
  fs::copy_file(start_folder_ / "tests/cluster/slow_daemon.so", "slow.so");
  WriteText("mark", "no daemon was slowed");
  const Strings slowly = {"env", "LD_PRELOAD=./slow.so",
                          "SLOW_DAEMON_MARK=" + fs::absolute("mark").string()};
  const Result result = Process(slowly + Mpirun(3) + Command("train job.yaml --output run")).Wait();
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_EQ(ReadText("mark"), "");
  EXPECT_EQ(Events("membership").at(0)["communicator"], "mpi");
}

TEST_P(Schedulers, AnMpiJobThatLosesARankEndsAndResumes) {
  const std::string train =
      "train job.yaml --output run --resume --set cluster.heartbeat_timeout=3s --set "
      "checkpoint.every_steps=10" +
      UseMpi();
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const int64_t earlier = LastStep();
    Process mpirun(Mpirun(3) + Command(train + kEndless));
    WaitUntil([&] { return LastStep() > earlier + 30; });
    kill(WorkerPids().at(1), signal);
    const Result stopped = mpirun.Wait();
    EXPECT_NE(stopped.code, 0);
    EXPECT_THAT(stopped.err, HasSubstr("MPI cannot replace a rank"));
    // Over TCP, Open MPI itself ends the job as soon as a socket closes.
    if (has_namespaces()) continue;
    EXPECT_TRUE(
        Mentions(stopped.err, {"rank 1", "as MPI cannot go on without the others", "is saved"}));
  }
  const std::string length = absl::StrCat(" --set train.steps=", LastStep() + 3);
  const Result result = Process(Mpirun(3) + Command(train + length)).Wait();
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_THAT(result.err, HasSubstr("Resuming after step"));
  ExpectUnbroken(length);
}

// mpirun kills its tasks a quarter of a second after SIGTERM, which is less than a step takes here.
TEST_P(Schedulers, AJobSavesThoughMpirunKillsItsTasksAtOnce) {
  Process mpirun(Mpirun(3) + Command(absl::StrCat("train job.yaml --output run", kEndless, UseMpi(),
                                                  " --drill slow:rank=1,ms=1500,step=3")));
  WaitUntil([&] { return LastStep() >= 2; });
  const std::vector<pid_t> workers = WorkerPids();
  kill(mpirun.pid(), SIGTERM);
  mpirun.Wait();
  WaitUntil([&] { return std::ranges::none_of(workers, IsAlive); });
  WaitUntil([&] { return LastEvent()["event"] == "end"; });
  EXPECT_EQ(LastEvent()["status"], "stopped");
  AwaitFreeFolder();
  const int64_t stopped = LastStep();
  EXPECT_THAT(ResumeToEnd(1, ""), HasSubstr(absl::StrCat("Resuming after step ", stopped, " ")));
  ExpectUnbroken("");
}

TEST_P(Schedulers, MpiKeepsTheCommunicatorsContract) {
  const auto run = [&](int ranks, const std::string& tests, int count) {
    const std::string folder =
        absl::StrCat(fs::current_path().string(), "/meeting-", ranks, "-", count);
    fs::create_directory(folder);
    const Strings suite = {
        "env", "LOCKSTEP_TEST_MEETING=" + folder,
        "LOCKSTEP_TEST_MPI=" + (start_folder_ / "launcher/plugins/mpi.so").string(),
        start_folder_ / "tests/backends/backends_test", "--gtest_filter=" + tests};
    const Result result = Process(Mpirun(ranks) + suite).Wait();
    EXPECT_EQ(CountOf(absl::StrCat("[  PASSED  ] ", count, " test"), result.out), ranks)
        << result.out << result.err;
    EXPECT_THAT(result.out, Not(HasSubstr("FAILED")));
  };
  if (has_namespaces()) GTEST_SKIP() << "the suite's coordinator is on loopback";
  // Bazel meant these for this program.
  for (const char* name : {"XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE", "TESTBRIDGE_TEST_ONLY",
                           "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX"})
    unsetenv(name);
  run(1, "*Contract*:*Impossible*", 11);
  run(2, "*Contract*:*DifferentCalls*", 11);
  run(2, "*AbortFrom*", 1);
  for (const int ranks : {3, 5}) run(ranks, "*Contract*", 10);
}

INSTANTIATE_TEST_SUITE_P(All, Schedulers, testing::Values(Network::kLoopback, Network::kNamespaces),
                         NameOf);

class Tasks : public Hosts {
 protected:
  void SetUp() override { Build(Network::kLoopback); }

  std::unique_ptr<Process> StartTask(const std::string& variables, const std::string& flags) const {
    return std::make_unique<Process>(Words("env " + variables) +
                                     Command("train job.yaml --output run" + flags));
  }
};

TEST_F(Tasks, OfALauncherThatGivesNoAddressAreRefused) {
  for (const auto& [launcher, variables] : std::vector<std::pair<std::string, std::string>>{
           {"mpiexec", "PMI_RANK=0 PMI_SIZE=2"},
           {"mpiexec", "PMI_ID=0 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2"},
           {"MVAPICH", "MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2"},
           {"PMIx", "PMIX_RANK=0"},
           {"PMIx", "PMIX_RANK=1"},
           {"PALS", "PALS_RANKID=0"},
           {"PALS", "PALS_RANKID=0 PALS_LOCAL_SIZE=2"},
           {"aprun", "ALPS_APP_PE=0"},
           {"jsrun", "JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2"},
           {"Flux", "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2"},
           {"AWS Batch", "AWS_BATCH_JOB_NODE_INDEX=0 AWS_BATCH_JOB_NUM_NODES=2"},
           {"SageMaker", R"(SM_HOSTS=["algo-1","algo-2"])"},
           {"SkyPilot", "SKYPILOT_NODE_RANK=0 SKYPILOT_NUM_NODES=2"},
           {"Horovod", "HOROVOD_RANK=0 HOROVOD_SIZE=2"},
           {"Kubeflow", "PET_NNODES=1:3 PET_RDZV_ENDPOINT=job-worker-0:23456"},
           {"PyTorch", "RANK=0 WORLD_SIZE=2"},
           {"Kubernetes", "JOB_COMPLETION_INDEX=0"}}) {
    const Result result = StartTask(variables, "")->Wait();
    EXPECT_EQ(result.code, 2) << variables;
    EXPECT_TRUE(Mentions(result.err, {launcher, "--coordinator HOST:PORT", "--nodes 1"}));
  }
  EXPECT_FALSE(fs::exists("run"));
}

TEST_F(Tasks, ThatWereRefusedFormOneJobAsAdvised) {
  for (const auto& [variables, flags] : std::vector<std::pair<std::string, std::string>>{
           {"PMI_RANK=$0 PMI_SIZE=2 MPI_LOCALRANKID=$0 MPI_LOCALNRANKS=2", ""},
           {"PMIX_RANK=$0", " --nodes 2 -n 1"},
           {"PET_NNODES=2:2 LOCKSTEP_HOST_NAME=worker-$0", " -n 1"}}) {
    fs::remove_all("run");
    const std::string advised = absl::StrCat(flags, " --coordinator 127.0.0.1:", FreePort());
    Job job;
    job["a"] = StartTask(absl::Substitute(variables, 0), advised);
    job["b"] = StartTask(absl::Substitute(variables, 1), advised);
    EXPECT_THAT(ExpectAllExit(job, 0).err, HasSubstr("2 ranks of 2 ")) << variables;
    ExpectUnbroken("");
  }
}

TEST_F(Tasks, WorkAloneIfAskedToOrIfThereIsNoOther) {
  EXPECT_EQ(StartTask("PMI_RANK=1 PMI_SIZE=2", " --nodes 1 -n 1")->Wait().code, 0);
  EXPECT_EQ(StartTask("PMIX_RANK=0", " --overwrite --nodes 1 -n 1")->Wait().code, 0);
  EXPECT_EQ(StartTask("PMI_RANK=0 PMI_SIZE=1", " --overwrite -n 1")->Wait().code, 0);
}

// A rank's local number also chooses its GPU.
TEST_F(Tasks, WithSeveralRanksOnOneHostNumberThemApart) {
  const std::string shared = absl::StrCat(
      " WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 LOCKSTEP_HOST_NAME=a MASTER_ADDR=a MASTER_PORT=",
      FreePort() - 1);
  Job job;
  job["a"] = StartTask("RANK=0 LOCAL_RANK=0" + shared, " -n 2");
  job["b"] = StartTask("RANK=1 LOCAL_RANK=1" + shared, " -n 2");
  ExpectAllExit(job, 0);
  for (int rank = 0; rank < 4; ++rank)
    EXPECT_TRUE(fs::exists(absl::StrCat("run/logs/a/rank-", rank, ".log"))) << rank;
}

}  // namespace
}  // namespace lockstep::test
