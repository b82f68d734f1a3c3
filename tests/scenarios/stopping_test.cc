// Signals that ask a job to stop.

#include <csignal>
#include <tuple>

#include "absl/time/clock.h"
#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

class Stopping : public ReproducibleJob {
 protected:
  static void ExpectSavedAtOneStep(const Result& result) {
    ASSERT_EQ(result.code, 75) << result.err;
    const Json end = Events("end").back();
    const int64_t step = end.at("step");
    EXPECT_EQ(end.at("status"), "stopped");
    EXPECT_EQ(Field("step", "step").back(), step);
    EXPECT_EQ(CheckpointNames().back(), absl::StrCat("step-", absl::Dec(step, absl::kZeroPad8)));
    EXPECT_TRUE(Mentions(result.err, {absl::StrCat("step ", step, " is saved"), "--resume"}));
    EXPECT_FALSE(std::filesystem::exists("run/model.safetensors"));
  }

  std::unique_ptr<Process> Start(const std::string& more_arguments = "") {
    const auto steps = [] {
      return std::filesystem::exists("run/metrics.jsonl") ? Events("step").size() : 0;
    };
    const size_t before = steps();
    auto launcher = std::make_unique<Process>(Resume(3, "--set train.steps=1e9 " + more_arguments));
    WaitUntil([&] { return steps() > before; });
    return launcher;
  }
};

TEST_F(Stopping, ASignalToTheLauncherOrAnyWorkerSavesOneStepAndExits75) {
  constexpr int kLauncher = -1;
  constexpr int kAll = 3;
  for (const auto& [signal, name] :
       {std::pair{SIGTERM, "SIGTERM"}, {SIGUSR1, "SIGUSR1"}, {SIGINT, "SIGINT"}}) {
    for (int target = kLauncher; target <= kAll; ++target) {
      SCOPED_TRACE(absl::StrCat(name, " to ", target));
      const auto launcher = Start();
      if (target == kLauncher || target == kAll) kill(launcher->pid(), signal);
      const std::vector<pid_t> workers = WorkerPids();
      for (int rank = 0; rank < kAll; ++rank) {
        if (target == rank || target == kAll) kill(workers[rank], signal);
      }
      const Result result = launcher->Wait();
      ExpectSavedAtOneStep(result);
      EXPECT_THAT(result.err, HasSubstr(absl::StrCat("stopped by ", name)));
    }
  }
  EXPECT_TRUE(Events("fault").empty());
  const Floats steps = Field("step", "step");
  EXPECT_EQ(steps.size(), steps.back());
  StopAndExpectUnbroken(*Start());
}

TEST_F(Stopping, EverySignalBySchedulersAndLimitsSaves) {
  for (const auto& [signal, name, to_worker] : {std::tuple{SIGUSR2, "SIGUSR2", false},
                                                {SIGXCPU, "SIGXCPU", true},
                                                {SIGALRM, "SIGALRM", true},
                                                {SIGPWR, "SIGPWR", false}}) {
    SCOPED_TRACE(name);
    const auto launcher = Start();
    const pid_t target = to_worker ? WorkerPids()[1] : launcher->pid();
    for (const int sent : {SIGPIPE, SIGXFSZ, signal}) kill(target, sent);  // Two are ignored.
    const Result result = launcher->Wait();
    ExpectSavedAtOneStep(result);
    EXPECT_THAT(result.err, HasSubstr(absl::StrCat("stopped by ", name)));
  }
  EXPECT_TRUE(Events("fault").empty());
}

TEST_F(Stopping, ALimitOnProcessorTimeSavesBeforeItKills) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "under a sanitizer, starting and saving take more than the limit";
#endif
  Strings command = Resume(1, "--set train.steps=1e9 --set cluster.threads=1");
  command.insert(command.begin(), {"sh", "-c", "ulimit -t 3 && exec \"$@\"", "sh"});
  const Result result = Process(command).Wait();
  ExpectSavedAtOneStep(result);
  EXPECT_THAT(result.err, HasSubstr("stopped by SIGXCPU"));
}

// A frozen worker holds the save up for as long as the test needs.
TEST_F(Stopping, ARepeatedTermDoesNotInterruptTheSaveButASecondCtrlCDoes) {
  for (const int signal : {SIGTERM, SIGINT}) {
    const auto launcher = Start("--set cluster.heartbeat_timeout=1h");
    const std::vector<pid_t> workers = WorkerPids();
    kill(workers[1], SIGSTOP);
    kill(launcher->pid(), signal);
    WaitUntil([&] { return Mentions(launcher->ErrorsSoFar(), {"saving, then stopping"}); });
    kill(launcher->pid(), signal);
    if (signal == SIGTERM) {
      for (const pid_t pid : workers) kill(pid, SIGTERM);
      absl::SleepFor(absl::Milliseconds(200));
      kill(workers[1], SIGCONT);
      ExpectSavedAtOneStep(launcher->Wait());
      continue;
    }
    const Result result = launcher->Wait();
    EXPECT_EQ(result.code, 1);
    EXPECT_TRUE(Mentions(result.err, {"second SIGINT", "without saving"}));
    EXPECT_TRUE(std::ranges::none_of(workers, IsAlive));
  }
}

TEST_F(Stopping, SurvivorsStillSaveIfARankDiesMeanwhile) {
  const auto launcher = Start();
  const pid_t victim = WorkerPids()[0];
  kill(victim, SIGSTOP);
  kill(launcher->pid(), SIGTERM);
  WaitUntil([&] { return Mentions(launcher->ErrorsSoFar(), {"saving, then stopping"}); });
  kill(victim, SIGKILL);
  const Result result = launcher->Wait();
  EXPECT_EQ(result.code, 75) << result.err;
  EXPECT_THAT(result.err, Not(HasSubstr("replacement")));
  EXPECT_EQ(CheckpointNames().size(), 1);
}

TEST_F(Stopping, ASignalAtAnyMomentOfStartUpExits75) {
  for (int delay = 0; delay < 100; delay += 10) {
    Process launcher(Resume(2, "--set train.steps=1e9"));
    // Until it has loaded and set its handlers, a signal ends it as it would any program.
    WaitUntil([&] { return Catches(launcher.pid(), SIGTERM); });
    absl::SleepFor(absl::Milliseconds(delay));
    kill(launcher.pid(), SIGTERM);
    const Result result = launcher.Wait();
    EXPECT_EQ(result.code, 75) << result.err;
  }
  StopAndExpectUnbroken(*Start());
}

}  // namespace
}  // namespace lockstep::test
