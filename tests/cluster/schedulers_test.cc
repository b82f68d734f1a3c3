// Jobs that a scheduler starts, with no flag for ranks or addresses.

#include <csignal>

#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

Strings Words(const std::string& text) { return absl::StrSplit(text, ' ', absl::SkipEmpty()); }

Strings operator+(Strings first, const Strings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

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
  const Strings slowly = {"env", "LD_PRELOAD=./slow.so",
                          "SLOW_DAEMON_MARK=" + fs::absolute("was-slow").string()};
  const Result result = Process(slowly + Mpirun(3) + Command("train job.yaml --output run")).Wait();
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_TRUE(fs::exists("was-slow"));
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
  run(1, "*Contract*:*Impossible*", 8);
  run(2, "*Contract*:*DifferentCalls*", 8);
  run(2, "*AbortFrom*", 1);
  for (const int ranks : {3, 5}) run(ranks, "*Contract*", 7);
}

INSTANTIATE_TEST_SUITE_P(All, Schedulers, testing::Values(Network::kLoopback, Network::kNamespaces),
                         NameOf);

class Slurm : public Hosts {
 protected:
  void SetUp() override {
    if (!fs::exists("/usr/sbin/slurmd") || !fs::exists("/usr/sbin/munged"))
      GTEST_SKIP() << "install slurm-wlm and munge";
    Build(Network::kNamespaces);
    if (IsSkipped()) return;
    // The path of munge's socket must be short.
    folder_ = "/tmp/slurm-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    const std::string script = start_folder_ / "tests/cluster/slurm.sh";
    ASSERT_EQ(Process({script, "configure", folder_, "a", "b"}).Wait().code, 0);
    setenv("SLURM_CONF", (folder_ + "/slurm.conf").c_str(), /*replace=*/1);
    daemons_.push_back(std::make_unique<Process>(Strings{script, "munge", folder_}));
    WaitUntil([&] { return fs::exists(folder_ + "/munge.socket"); });
    daemons_.push_back(std::make_unique<Process>(On("a", {script, "controller", folder_})));
    for (const char* host : {"a", "b"})
      daemons_.push_back(std::make_unique<Process>(On(host, {script, "node", folder_})));
    WaitUntil([&] { return Call(Words("sinfo -h -p usual -t idle -o %D")).out == "2\n"; });
    setenv("PATH",
           absl::StrCat((start_folder_ / "launcher").string(), ":", std::getenv("PATH")).c_str(),
           /*replace=*/1);
  }

  void TearDown() override {
    if (folder_.empty()) return;
    Call(Words("scancel --signal KILL --full --user root"));
    daemons_.clear();
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  Result Call(const Strings& command) const { return Process(On("a", command)).Wait(); }

 private:
  std::string folder_;
  std::vector<std::unique_ptr<Process>> daemons_;
};

TEST_F(Slurm, SrunWithATaskForEachRankOrEachMachineAndARequeueOnPreemption) {
  const Result result = Call(Words("srun -N 2 -n 3 lockstep train job.yaml --output run"));
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_THAT(result.err, HasSubstr("3 ranks of 3 tasks"));
  ExpectUnbroken("");

  fs::remove_all("run");
  unsetenv("LOCKSTEP_TOKEN");
  WriteText("long.yaml", "extends: job.yaml\ntrain: {steps: 1e9}\n");
  ASSERT_EQ(
      Call(Strings{"sbatch", "--output=slurm.log", start_folder_ / "configs/deploy/train.sbatch"} +
           Words("long.yaml --output run -n 2"))
          .code,
      0);
  AwaitGroup(0, 4);
  const auto await_stop = [&](size_t count) {
    WaitUntil([&] { return Events("end").size() == count; });
    EXPECT_EQ(Events("end").back()["status"], "stopped") << ReadText("slurm.log");
  };
  ASSERT_EQ(Call(Words("sbatch -p urgent -N 2 --exclusive --output=/dev/null --wrap true")).code,
            0);
  await_stop(1);
  const int64_t preempted = LastStep();
  WaitUntil([&] { return LastStep() > preempted; });

  // As before the time limit, when the script itself requeues.
  Call(Words("scancel --signal USR1 --name lockstep"));
  await_stop(2);
  const int64_t steps = LastStep() + 3;
  WriteText("long.yaml", absl::StrCat("extends: job.yaml\ntrain: {steps: ", steps, "}\n"));
  WaitUntil([&] { return Events("end").size() == 3; });
  WaitUntil([&] { return Call(Words("squeue -h")).out.empty(); });
  EXPECT_EQ(CountOf("Resuming after step", ReadText("slurm.log")), 2) << ReadText("slurm.log");
  ExpectUnbroken(absl::StrCat(" --set train.steps=", steps));
}

}  // namespace
}  // namespace lockstep::test
