// Processes: signals, deaths, cores and shared memory.

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "core/base/file.h"
#include "core/base/resources.h"
#include "tests/support/scenario.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Launching : public Scenario {
 protected:
  Launching() { WriteClassifier(8); }

  // The run has ended, with one message that is also its one fault event.
  static void ExpectOneCause(const Result& result, int code, int rank, const Strings& cause) {
    EXPECT_EQ(result.code, code);
    const std::vector<Json> faults = Events("fault");
    ASSERT_EQ(faults.size(), 1);
    const std::string message = faults[0].at("message");
    EXPECT_EQ(CountOf(message, result.err), 1);
    EXPECT_EQ(faults[0].at("ranks"), Json::array({rank}));
    EXPECT_TRUE(Mentions(message, cause));
    EXPECT_TRUE(Mentions(
        message, {absl::StrCat("at step ", faults[0].at("step").dump(), ", rank ", rank, " ")}));

    // Every finished step is on record, whichever rank was lost.
    const Floats steps = Field("step", "step");
    EXPECT_EQ(steps.back(), steps.size());
    EXPECT_NEAR(faults[0].at("step"), steps.back(), 1);
    EXPECT_EQ(Events("end").at(0).at("status"), code == 1 ? "failed" : "stopped");
    EXPECT_THAT(result.err, HasSubstr("is saved"));
    EXPECT_FALSE(fs::exists("run/model.safetensors"));
    for (const pid_t pid : WorkerPids()) EXPECT_FALSE(IsAlive(pid));
  }

  Result LockstepWith(const Strings& variables, const std::string& arguments) const {
    Strings command = Command(arguments);
    command.insert(command.begin(), variables.begin(), variables.end());
    command.insert(command.begin(), "env");
    return Process(command).Wait();
  }

  static std::string MapsOf(pid_t pid) { return ReadText(absl::StrCat("/proc/", pid, "/maps")); }
};

// The shared memory has no name, so it is gone when the processes are.
TEST_F(Launching, NothingOutlivesTheLauncherEvenAFrozenWorker) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGKILL}) {
    for (const bool freeze : {false, true}) {
      const auto launcher = StartEndless(2, "--set cluster.heartbeat_timeout=1s");
      const std::vector<pid_t> workers = WorkerPids();
      for (const std::string_view line : absl::StrSplit(MapsOf(workers[0]), '\n')) {
        if (!Mentions(line, {"w-s "})) continue;
        EXPECT_THAT(line, testing::EndsWith(" (deleted)"));
      }
      if (freeze) kill(workers[1], SIGSTOP);
      kill(launcher->pid(), signal);
      const Result result = launcher->Wait();
      WaitUntil([&] { return std::ranges::none_of(workers, IsAlive); });
      if (signal == SIGKILL) continue;
      EXPECT_EQ(result.code, 75);
      EXPECT_TRUE(Mentions(result.err, {"stopped by SIG", "is saved"}));
      EXPECT_EQ(Events("end").at(0).at("status"), "stopped");
    }
  }
}

// With a heartbeat timeout of an hour, only noticing the death itself can end the job.
TEST_F(Launching, AKilledRankIsNamedOnceWithItsStep) {
  for (const auto& [rank, signal, name, communicator] : {std::tuple{2, SIGKILL, "SIGKILL", "host"},
                                                         {2, SIGSEGV, "SIGSEGV", "tcp"},
                                                         {0, SIGKILL, "SIGKILL", "tcp"}}) {
    const auto launcher = StartEndless(
        4, absl::StrCat("--set cluster.min_ranks=4 --set cluster.max_restarts=0 "
                        "--set cluster.heartbeat_timeout=1h --set cluster.communicator=",
                        communicator));
    const pid_t victim = WorkerPids()[rank];
    kill(victim, signal);
    ExpectOneCause(launcher->Wait(), 75, rank,
                   {absl::StrCat("pid ", victim), absl::StrCat("killed by ", name)});
  }
}

TEST_F(Launching, BadDataIsNamedOnceAndNotRetried) {
  const auto launcher = StartEndless(4, "--set data.shuffle=false");
  const float label = 77;
  const Fd file(open("y.npy", O_WRONLY));
  ASSERT_EQ(pwrite(file.get(), &label, sizeof(label), fs::file_size("y.npy") - 2 * sizeof(label)),
            sizeof(label));
  const Result result = launcher->Wait();
  EXPECT_EQ(result.code, 1);
  EXPECT_EQ(CountOf("y.npy has changed", result.err), 1) << result.err;
  EXPECT_THAT(Faults(), ElementsAre(HasSubstr("changed_data stop")));
  EXPECT_EQ(CountOf(" pid ", ReadText("run/logs/rank-2.log")), 1) << "it was tried again";
}

// The limit lets a rank start, and not allocate its activations.
TEST_F(Launching, RunningOutOfMemoryIsNamedAndNotRetried) {
  NoteRanks(2);
  WriteClassifier(2000);
  Strings command = Command(
      "train job.yaml --output run -n 2 --set train.batch_size=2000 --set "
      "model.layers.0.out_features=100000");
  command.insert(command.begin(), {"sh", "-c", "ulimit -d 700000 && exec \"$@\"", "sh"});
  const Result result = Process(command).Wait();
  EXPECT_EQ(result.code, 1);
  EXPECT_EQ(CountOf("out of memory", result.err), 1) << result.err;
  EXPECT_THAT(result.err, Not(HasSubstr("replacement")));
}

TEST_F(Launching, RanksThatAreNotBoundDivideTheCoresOnWhichTheyDecode) {
  WriteClassifier(8);
  Train(2, "--set cluster.bind_cores=false --set cluster.threads=1");
  EXPECT_THAT(ReadText("run/logs/rank-1.log"),
              HasSubstr(absl::StrCat("a share of ", std::max(1, AvailableCores() / 2), " core")));
}

TEST_F(Launching, AJobThatIsSuspendedAsAWholeGoesOn) {
  const auto launcher = StartEndless(2, "--set cluster.heartbeat_timeout=1500ms");
  std::vector<pid_t> job = WorkerPids();
  job.push_back(launcher->pid());
  for (const pid_t pid : job) kill(pid, SIGSTOP);
  absl::SleepFor(absl::Seconds(2));
  for (const pid_t pid : job) kill(pid, SIGCONT);
  absl::SleepFor(absl::Milliseconds(500));
  const uintmax_t size = fs::file_size("run/metrics.jsonl");
  WaitUntil([&] { return fs::file_size("run/metrics.jsonl") > size; });
  EXPECT_TRUE(std::ranges::all_of(job, IsAlive));
}

// The cgroup quota's part is in tests/core/base_test.cc.
TEST_F(Launching, RanksAndThreadsFollowTheAffinityMask) {
  WriteJob(Array::Filled({64, 512}, 1), Array::Filled({64}, 0), R"(
model: {layers: [{type: linear, out_features: 512}, {type: relu}]}
loss: {type: cross_entropy}
optimizer: {type: sgd}
train: {batch_size: 64, steps: 1})");
  // OpenMP's threads keep the program's name; gRPC renames its own.
  const auto compute_threads = [&](const std::string& arguments) {
    const auto launcher = StartEndless(1, arguments);
    int count = 0;
    for (const auto& task :
         fs::directory_iterator(absl::StrCat("/proc/", WorkerPids()[0], "/task"))) {
      count += ReadFile(task.path() / "comm", 100).value_or("") == "lockstep\n" ? 1 : 0;
    }
    return count;
  };
  const int baseline = compute_threads("--set cluster.threads=1");
  EXPECT_EQ(compute_threads("--set cluster.threads=3"), baseline + 2);
  EXPECT_EQ(compute_threads(""), baseline + AvailableCores() - 1);

  std::jthread([&] {  // Processes inherit the mask of the thread that starts them.
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(sched_getcpu(), &one_core);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one_core), &one_core), 0);
    EXPECT_EQ(compute_threads(""), baseline);
    EXPECT_THAT(Lockstep("check job.yaml").out, HasSubstr("1 rank (cpu, 1 thread each"));
    EXPECT_THAT(Lockstep("check job.yaml -n 4").out, HasSubstr("4 ranks (cpu, 1 thread each"));
  })
      .join();
}

TEST_F(Launching, OpenMpVariablesChangeNeitherTheNumbersNorTheCores) {
  const std::string wide = " --set model.layers.0.out_features=50000 --set cluster.threads=3";
  const Arrays expected = Train(1, wide);
  const std::string cores = Lockstep("check job.yaml").out;
  for (const char* variable : {"OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true", "OMP_MAX_ACTIVE_LEVELS=0",
                               "OMP_PROC_BIND=true"}) {
    EXPECT_EQ(LockstepWith({variable}, "train job.yaml --output run --overwrite -n 1" + wide).code,
              0);
    EXPECT_TRUE(Close(ParseArrays(ReadText("run/model.safetensors")), expected, 0)) << variable;
    EXPECT_EQ(LockstepWith({variable}, "check job.yaml").out, cores) << variable;
  }
}

TEST_F(Launching, ATinyDevShmDoesNotMatter) {
  Strings command = {"unshare", "--map-root-user",
                     "--mount", "sh",
                     "-c",      "mount -t tmpfs -o size=64k tmpfs /dev/shm && exec \"$@\"",
                     "sh"};
  command.emplace_back("true");
  if (Process(command).Wait().code != 0) GTEST_SKIP() << "this user cannot make a mount namespace";
  command.pop_back();
  NoteRanks(2);
  for (const std::string& word :
       Command("train job.yaml --output run -n 2 --set model.layers.0.out_features=200000")) {
    command.push_back(word);
  }
  const Result result = Process(command).Wait();
  EXPECT_EQ(result.code, 0) << result.err;
  EXPECT_EQ(Events("membership").at(0).at("communicator"), "host");
}

TEST_F(Launching, RanksShareTheDataAndUseNoDevShm) {
  ASSERT_EQ(Process({"gzip", "x.npy"}).Wait().code, 0);
  const auto launcher = StartEndless(2, "--set data.train.inputs=x.npy.gz");
  Strings inodes;
  for (const pid_t pid : WorkerPids()) {
    const std::string maps = MapsOf(pid);
    EXPECT_TRUE(Mentions(maps, {"/y.npy", "/memfd:lockstep-segment"}));
    EXPECT_THAT(maps, Not(HasSubstr("/dev/shm")));
    for (const std::string_view line : absl::StrSplit(maps, '\n')) {
      const Strings fields = absl::StrSplit(line, ' ');
      if (Mentions(line, {"/memfd:lockstep-data"})) inodes.push_back(fields.at(4));
    }
  }
  ASSERT_EQ(inodes.size(), 2);
  EXPECT_EQ(inodes[0], inodes[1]);
}

TEST_F(Launching, TwoJobsCannotShareARunFolder) {
  const auto launcher = StartEndless(1);
  const Result second = Lockstep("train job.yaml --output run --overwrite");
  EXPECT_EQ(second.code, 2);
  EXPECT_THAT(second.err, HasSubstr("another job is running"));
  EXPECT_TRUE(IsAlive(WorkerPids()[0]));
}

TEST_F(Launching, ProxySettingsDoNotDivertTheCoordinator) {
  const Strings proxies = {"http_proxy=http://127.0.0.1:1", "grpc_proxy=http://127.0.0.1:1"};
  EXPECT_EQ(LockstepWith(proxies, "train job.yaml --output run -n 2").code, 0);
}

}  // namespace
}  // namespace lockstep::test
