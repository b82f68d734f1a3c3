// Jobs under real Slurm, by srun and by the shipped batch script.

#include <array>
#include <csignal>
#include <cstring>
#include <iostream>

#include "absl/strings/numbers.h"
#include "core/base/file.h"
#include "tests/cluster/hosts.h"
#include "tests/cluster/words.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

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
    ASSERT_EQ(Process({script, "configure", folder_, "a", "b", "c"}).Wait().code, 0);
    setenv("SLURM_CONF", (folder_ + "/slurm.conf").c_str(), /*replace=*/1);
    daemons_.push_back(std::make_unique<Process>(Strings{script, "munge", folder_}));
    WaitUntil([&] { return fs::exists(folder_ + "/munge.socket"); });
    daemons_.push_back(std::make_unique<Process>(On("a", {script, "controller", folder_})));
    for (const char* host : {"a", "b", "c"})
      daemons_.push_back(std::make_unique<Process>(On(host, {script, "node", folder_})));
    WaitUntil([&] { return Call(Words("sinfo -h -p usual -t idle -o %D")).out == "3\n"; });
    setenv("PATH",
           absl::StrCat((start_folder_ / "launcher").string(), ":", std::getenv("PATH")).c_str(),
           /*replace=*/1);
    SetJob("train: {steps: 1e9}");
  }

  void TearDown() override {
    if (folder_.empty()) return;
    if (HasFailure()) std::cerr << ReadFile("slurm.log", 1 << 20).value_or("");
    daemons_.clear();
    for (const char* node : {"a", "b", "c"}) CutPower(node);
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  Result Call(const Strings& command) const { return Process(On("a", command)).Wait(); }

  // The shipped script trains this job, which it reads at each start.
  static void SetJob(const std::string& keys) {
    WriteText("long.yaml",
              absl::StrCat("extends: job.yaml\ncluster: {heartbeat_timeout: 3s}\n", keys, "\n"));
  }

  // Submits the shipped script, which makes its own token, as job 1.
  void Submit(const std::string& options, const std::string& flags = "-n 1") const {
    unsetenv("LOCKSTEP_TOKEN");
    const Result result = Call(Words("sbatch --output=slurm.log " + options) +
                               Strings{start_folder_ / "configs/deploy/train.sbatch"} +
                               Words("long.yaml --output run " + flags));
    if (result.code != 0) throw std::runtime_error(result.err);
  }

  void Update(const std::string& settings) const {
    const Result result = Call(Words("scontrol update " + settings));
    EXPECT_EQ(result.code, 0) << result.err;
  }

  // Waits until job 1 has left the queue, and returns Slurm's record of it.
  std::string AwaitRecord() const {
    WaitUntil([&] { return Call(Words("squeue -h")).out.empty(); });
    return Call(Words("scontrol show job 1")).out + ReadText("slurm.log");
  }

  static void AwaitStop(size_t count) {
    WaitUntil([&] { return Events("end").size() >= count; });
    EXPECT_EQ(Events("end").back()["status"], "stopped") << ReadText("slurm.log");
  }

  // Lets a job that has stopped start again, with three steps to go, and expects it to finish as if
  // nothing had happened. The partition must be down, so that it has not started yet.
  void ExpectToResumeAndFinish(int restarts) const {
    ASSERT_THAT(CheckpointNames(), Not(testing::IsEmpty()));
    const int64_t stopped = std::stoll(CheckpointNames().back().substr(std::strlen("step-")));
    EXPECT_GE(stopped, LastStep());
    SetJob(absl::StrCat("train: {steps: ", stopped + 3, "}"));
    Update("partition=usual state=up");
    EXPECT_TRUE(Mentions(AwaitRecord(),
                         {"JobState=COMPLETED", "ExitCode=0:0", absl::StrCat("Restarts=", restarts),
                          absl::StrCat("Resuming after step ", stopped, " ")}));
    ExpectUnbroken(absl::StrCat(" --set train.steps=", stopped + 3));
  }

  static pid_t LauncherOfRank(int rank) {
    return static_cast<pid_t>(StatusField(WorkerPids().at(rank), "PPid", 10));
  }

  // Ends the jobs' processes on a node as a power cut would, so that they tell nobody. They are the
  // slurmstepd processes in the node's namespace, and their descendants.
  void CutPower(const std::string& node) const {
    const std::string own = Process(On(node, Words("readlink -n /proc/self/ns/uts"))).Wait().out;
    ASSERT_THAT(own, HasSubstr("uts:"));
    std::vector<pid_t> doomed;
    for (const fs::path& entry : fs::directory_iterator("/proc")) {
      pid_t pid = 0;
      if (std::error_code ignored; absl::SimpleAtoi(entry.filename().string(), &pid) &&
                                   fs::read_symlink(entry / "ns/uts", ignored) == own &&
                                   ReadFile(entry / "comm", 100).value_or("") == "slurmstepd\n")
        doomed.push_back(pid);
    }
    for (size_t i = 0; i < doomed.size(); ++i) {
      kill(doomed[i], SIGSTOP);
      for (const pid_t child : ChildrenOf(doomed[i])) doomed.push_back(child);
    }
    // Children go first, as the kernel would wake a stopped process whose group became an orphan.
    std::ranges::reverse(doomed);
    for (const pid_t pid : doomed) kill(pid, SIGKILL);
  }

  void LoseNode(const std::string& node, bool loses_power) const {
    Submit("--nodes 2-3");
    AwaitGroup(0, 3);
    Update("partition=usual state=down");
    const std::array launchers = {LauncherOfRank(0), LauncherOfRank(1), LauncherOfRank(2)};
    if (loses_power) CutPower(node);
    Update(absl::StrCat("nodename=", node, " state=down reason=test"));
    WaitUntil([&] { return std::ranges::none_of(launchers, IsAlive); });
    ExpectToResumeAndFinish(/*restarts=*/1);
    EXPECT_EQ(Events("membership").back()["ranks"].size(), 2);
  }

 private:
  std::string folder_;
  std::vector<std::unique_ptr<Process>> daemons_;
};

TEST_F(Slurm, SrunWithATaskForEachRank) {
  const Result result = Call(Words("srun -N 2 -n 3 lockstep train job.yaml --output run"));
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_THAT(result.err, HasSubstr("3 ranks of 3 tasks"));
  ExpectUnbroken("");
}

TEST_F(Slurm, TasksMeetThoughTaskZeroIsNotOnTheFirstNode) {
  WriteText("nodes", "c\na\nb\n");
  const Result result = Call(Words(
      "env SLURM_HOSTFILE=nodes srun -m arbitrary -n 3 lockstep train job.yaml -n 1 --output run"));
  ASSERT_EQ(result.code, 0) << result.err;
  EXPECT_EQ(Events("membership").at(0)["ranks"][0]["host"], "c");
}

TEST_F(Slurm, ACommandInTheShellOfAStepRunsAlone) {
  // As with a user's shell, the second task reads the end of its input and exits.
  WriteText("typed", "lockstep train job.yaml --output run -n 1; exit\n");
  const Result result =
      Call({"sh", "-c", "script -qec 'srun -n 2 --pty bash --norc' /dev/null <typed"});
  ASSERT_EQ(result.code, 0) << result.out;
  ExpectUnbroken("");
}

TEST_F(Slurm, TheScriptIsRequeuedAfterAPreemptionAndBeforeItsTimeLimit) {
  Submit("", "-n 2");
  AwaitGroup(0, 4);
  ASSERT_EQ(Call(Words("sbatch -p urgent -N 3 --exclusive --output=/dev/null --wrap true")).code,
            0);
  AwaitStop(1);
  const int64_t preempted = LastStep();
  WaitUntil([&] { return LastStep() > preempted; });

  Update("partition=usual state=down");
  Call(Words("scancel --signal USR1 1"));
  AwaitStop(2);
  ExpectToResumeAndFinish(/*restarts=*/2);
}

TEST_F(Slurm, AJobWhoseTimeRunsOutBeforeItTrainsIsNotRequeued) {
  WriteText("slurm.log", "step 1/9  epoch 1\n");  // From an earlier allocation.
  Submit("", "-n 1 --nodes 3");                   // The two tasks wait for a third.
  WaitUntil([] { return Mentions(ReadText("slurm.log"), {"Waiting: "}); });
  Update("partition=usual state=down");
  Call(Words("scancel --signal USR1 1"));
  EXPECT_TRUE(Mentions(AwaitRecord(), {"JobState=FAILED", "Restarts=0", "Raise --time"}));
}

TEST_F(Slurm, AJobWhoseFirstNodeIsSetDownSavesAndIsRequeued) { LoseNode("a", false); }
TEST_F(Slurm, AJobWhoseLastNodeIsSetDownSavesAndIsRequeued) { LoseNode("c", false); }
TEST_F(Slurm, AJobWhoseFirstNodeLosesPowerSavesAndIsRequeued) { LoseNode("a", true); }

TEST_F(Slurm, AJobThatOutlivesATaskIsRequeuedBeforeItsTimeLimit) {
  Submit("--nodes 3");
  AwaitGroup(0, 3);
  kill(LauncherOfRank(2), SIGKILL);
  AwaitGroup(1, 2);
  Update("partition=usual state=down");
  Call(Words("scancel --signal USR1 1"));
  AwaitStop(1);
  ExpectToResumeAndFinish(/*restarts=*/1);
}

TEST_F(Slurm, AJobThatOutlivesATaskCompletes) {
  SetJob("");
  Submit("--nodes 3", "-n 1 --drill slow:rank=2,ms=60000,step=3");
  WaitUntil([&] { return LastStep() >= 2; });
  kill(LauncherOfRank(2), SIGKILL);
  EXPECT_TRUE(Mentions(AwaitRecord(), {"JobState=COMPLETED", "Restarts=0", "status 137"}));
  ExpectUnbroken("");
}

TEST_F(Slurm, AJobThatFailsIsNotRequeued) {
  Submit("", "-n 1 --drill nan-gradient:rank=1,step=3");
  EXPECT_TRUE(
      Mentions(AwaitRecord(), {"JobState=FAILED", "ExitCode=1:0", "Restarts=0", "not finite"}));
  EXPECT_EQ(Events("end").size(), 1);
}

// Each time, the job saves and exits with 75.
TEST_F(Slurm, AJobThatKeepsLosingRanksFailsInTheEnd) {
  Submit("", "-n 1 --set cluster.min_ranks=2 --set cluster.max_restarts=0");
  for (size_t attempt = 1; attempt <= 3; ++attempt) {
    AwaitGroup(0, 2);
    kill(WorkerPids().at(1), SIGKILL);
    AwaitStop(attempt);
  }
  EXPECT_TRUE(Mentions(AwaitRecord(), {"JobState=FAILED", "Restarts=0", "three times"}));
}

TEST_F(Slurm, TheScriptsTokenReachesTheTasksWhateverIsExported) {
  SetJob("");
  // A task that fell back on the user's own token would refuse this file.
  fs::create_directories(".config/lockstep/token");
  Submit("--export=PATH,SLURM_CONF,HOME");
  EXPECT_TRUE(Mentions(AwaitRecord(), {"JobState=COMPLETED", "2 ranks of 2 tasks"}));
}

}  // namespace
}  // namespace lockstep::test
