// Faults at random moments, after which the result must be an undisturbed run's. A job that stops
// must say why, and is then resumed. `./dev chaos` runs the long version.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "absl/time/clock.h"
#include "core/base/file.h"
#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class Chaos : public Hosts {
 protected:
  using Counts = std::map<std::string, int>;
  using FaultKinds = std::vector<std::pair<std::string, std::function<void()>>>;

  int Draw(int limit) { return static_cast<int>(random_() % limit); }
  void SleepUpTo(int milliseconds) {
    absl::SleepFor(absl::Microseconds(Draw(1000 * milliseconds)));
  }

  // Inflicts each kind once, and then kinds at random. `recover` returns once the job trains.
  void Inflict(const FaultKinds& kinds, int faults, const std::function<void()>& recover) {
    for (int done = 0; done < faults; ++done) {
      recover();
      SleepUpTo(150);
      const int count = static_cast<int>(kinds.size());
      const auto& [name, inflict] = kinds[done < count ? done : Draw(count)];
      inflict();
      ++inflicted_[name];
    }
    recover();
  }

  // Whether the latest event is a step that was made after `time`.
  static bool HasSteppedSince(absl::Time time) {
    const Json last = LastEvent();
    return !last.is_null() && last["event"] == "step" &&
           last["time"] > absl::ToDoubleSeconds(time - absl::UnixEpoch());
  }

  static std::vector<pid_t> WorkersOf(const Process& launcher) {
    std::vector<pid_t> workers = ChildrenOf(launcher.pid());
    std::erase_if(workers, [](pid_t pid) {
      return !Mentions(ReadFile(absl::StrCat("/proc/", pid, "/cmdline"), 1 << 20).value_or(""),
                       {"--label"});
    });
    return workers;
  }

  // Gives those that it signalled, which may still be starting.
  std::vector<pid_t> Signal(const Process& launcher, size_t count, int signal) {
    std::vector<pid_t> victims = WorkersOf(launcher);
    std::ranges::shuffle(victims, random_);
    victims.resize(std::min(count, victims.size()));
    for (const pid_t pid : victims) kill(pid, signal);
    return victims;
  }

  static void KillWithWorkers(std::unique_ptr<Process>& launcher) {
    const std::vector<pid_t> workers = WorkersOf(*launcher);
    launcher.reset();
    WaitUntil([&] { return std::ranges::none_of(workers, IsAlive); });
  }

  // Runs `job` with `faults` in each of `jobs` processes at once, since most of the time goes on
  // waiting. Each has a folder and a seed of its own. They take the precisions in turn, from one
  // that the seed and `first_turn` choose.
  void RunSideBySide(int jobs, int faults, int first_turn, const std::function<void(int)>& job) {
    const auto run = [&, start = first_turn + Draw(2)](int index) {
      const std::string precision = PrecisionInTurn(start + index);
      std::cout << "job " << index << " is in " << precision << "\n";
      WritePrecision(precision);
      job(faults);
    };
    if (jobs == 1) return run(0);
    std::map<pid_t, std::string> folders;
    for (int i = 0; i < jobs; ++i) {
      const std::string folder = absl::StrCat("job-", i);
      std::filesystem::create_directory(folder);
      for (const char* file : {"job.yaml", "x.npy", "y.npy"}) std::filesystem::copy(file, folder);
      const uint64_t seed = random_();
      fflush(nullptr);
      if (const pid_t child = fork(); child != 0) {
        folders[child] = folder;
        continue;
      }
      std::filesystem::current_path(folder);
      random_.seed(seed);
      try {
        run(i);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
      StopAll();
      WriteText("inflicted.json", Json(inflicted_).dump());
      fflush(nullptr);
      _exit(HasFailure() ? 1 : 0);
    }
    for (const auto& [child, folder] : folders) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0) << folder;
      for (const auto& [kind, count] :
           Json::parse(ReadText(folder + "/inflicted.json")).get<Counts>())
        inflicted_[kind] += count;
    }
  }

  // Kills the launchers that a failure has left running.
  virtual void StopAll() = 0;

  void TearDown() override {
    int total = 0;
    for (const auto& [kind, count] : inflicted_) {
      std::cout << count << "\t" << kind << "\n";
      total += count;
    }
    std::cout << total << "\tfaults in all\n";
  }

  std::mt19937_64 random_ = SeededRandom();
  Counts inflicted_;
};

class ChaosOnOneMachine : public Chaos {
 protected:
  static constexpr int kRanks = 3;
  // Evaluation and saves are frequent, so that faults often land in them. The wide layer makes
  // steps long enough for the undisturbed run to be short.
  static constexpr const char* kJob =
      "--set model.layers.0.out_channels=200 --set train.eval_every_steps=4 "
      "--set checkpoint.every_steps=3 --set checkpoint.best.metric=loss "
      "--set cluster.heartbeat_timeout=500ms --set cluster.max_restarts=1e6";

  void RunJob(int faults) {
    ASSERT_EQ(mkfifo("errors", 0600), 0);
    errors_ = Fd(open("errors", O_RDWR | O_NONBLOCK | O_CLOEXEC));
    Launch();
    const auto kill_workers = [this](int count) { Signal(*launcher_, count, SIGKILL); };
    const FaultKinds kinds = {{"killed worker", [&] { kill_workers(1); }},
                              {"frozen worker", [&] { Freeze(1); }},
                              {"all workers frozen", [&] { Freeze(kRanks); }},
                              {"two workers killed at once", [&] { kill_workers(2); }},
                              {"worker killed during a recovery",
                               [&] {
                                 kill_workers(1);
                                 SleepUpTo(30);
                                 kill_workers(1);
                               }},
                              {"all workers killed", [&] { kill_workers(kRanks); }},
                              {"whole job killed",
                               [&] {
                                 KillWithWorkers(launcher_);
                                 Launch();
                               }},
                              {"blocked output", [&] { BlockOutput(); }}};
    Inflict(kinds, faults, [&] {
      ReadErrors();
      AwaitProgress();
    });
    std::cout << "lost workers by phase: " << Json(PhasesHit()) << "\n";
    EXPECT_TRUE(!IsLongRun() || AllPhasesAreHit());
    StopAndExpectUnbroken(*launcher_, kJob);
    ExpectAtMostOneStepRepeatedWhileARankSurvives();
    for (const Json& fault : Events("fault"))
      EXPECT_THAT(fault.at("kind"), testing::AnyOf("rank_lost", "stall")) << fault;
    EXPECT_THAT(CheckpointNames(),
                testing::AllOf(testing::SizeIs(3), testing::Each(testing::SizeIs(13))));
  }

 private:
  void StopAll() override { launcher_.reset(); }

  void Launch() {
    Strings command =
        Resume(kRanks, absl::StrCat(kJob, kEndless,
                                    " --set cluster.communicator=", Draw(2) == 0 ? "host" : "tcp"));
    command.insert(command.begin(), {"sh", "-c", R"(exec "$@" 2>errors)", "sh"});
    launcher_ = std::make_unique<Process>(command);
  }

  std::string ReadErrors() const {
    std::string text(1 << 16, '\0');
    text.resize(std::max<ssize_t>(0, read(errors_.get(), text.data(), text.size())));
    return text;
  }

  void AwaitProgress() const {
    const absl::Time start = absl::Now();
    WaitUntil([&] {
      if (!IsAlive(launcher_->pid())) throw std::runtime_error("the job ended: " + ReadErrors());
      return HasSteppedSince(start);
    });
  }

  // They wake before, about when, or after one would be evicted.
  void Freeze(int count) {
    const std::vector<pid_t> frozen = Signal(*launcher_, count, SIGSTOP);
    absl::SleepFor(absl::Milliseconds(300 + Draw(400)));
    for (const pid_t pid : WorkersOf(*launcher_)) {
      if (std::ranges::count(frozen, pid) > 0) kill(pid, SIGCONT);
    }
  }

  // The job must go on although the warning of a lost worker finds the pipe full.
  void BlockOutput() {
    for (const std::string& filler : {std::string(4096, '\n'), std::string("\n")}) {
      while (write(errors_.get(), filler.data(), filler.size()) > 0) {
      }
    }
    const int64_t generation = Generation();
    Signal(*launcher_, 1, SIGKILL);
    WaitUntil([&] { return Generation() > generation; });
    AwaitProgress();
  }

  // How many lost workers were in each phase, as the product's own events tell.
  static std::map<std::string, int> PhasesHit() {
    std::map<std::string, int> hits = {{"step", 0}, {"collective", 0}, {"evaluation", 0},
                                       {"save", 0}, {"recovery", 0},   {"frozen", 0}};
    for (const Json& fault : Events("fault")) {
      for (const std::string& phase : fault.value("during", Strings())) ++hits[phase];
      if (Mentions(fault.at("message").get<std::string>(), {"no heartbeat"})) ++hits["frozen"];
    }
    return hits;
  }

  static bool AllPhasesAreHit() {
    return std::ranges::all_of(PhasesHit(), [](const auto& phase) { return phase.second > 0; });
  }

  static void ExpectAtMostOneStepRepeatedWhileARankSurvives() {
    std::set<pid_t> group;
    std::set<pid_t> makers;  // Of the previous step.
    int64_t previous = 0;
    int recoveries = 0;
    int repeats = 0;
    for (const Json& event : Events("")) {
      if (event["event"] == "membership") {
        group.clear();
        for (const Json& rank : event["ranks"]) group.insert(rank["pid"].get<pid_t>());
      }
      if (event["event"] != "step") continue;
      const int64_t step = event["step"];
      ASSERT_LE(step, previous + 1) << "a gap";
      if (std::ranges::any_of(group, [&](pid_t pid) { return makers.contains(pid); })) {
        ASSERT_GE(step, previous) << event;
        recoveries += group != makers ? 1 : 0;
        repeats += step == previous ? 1 : 0;
      }
      previous = step;
      makers = group;
    }
    EXPECT_GT(recoveries, 0);
    std::cout << previous << " steps; " << recoveries
              << " changes of group with a survivor repeated " << repeats << "\n";
  }

  Fd errors_;  // The pipe that is the launcher's standard error.
  std::unique_ptr<Process> launcher_;
};

// Three machines share the folder "run", and a serves the coordinator.
class ChaosInACluster : public Chaos {
 protected:
  void RunJob(int faults) {
    Build(Network::kEither);
    std::filesystem::copy_file(start_folder_ / "tests/support/faulty_disk.so", "disk.so");
    FaultKinds kinds = {{"lost coordinator", [&] { LoseCoordinator(); }},
                        {"lost coordinator, then SIGTERM", [&] { LoseCoordinatorAndStop(); }},
                        {"full disk", [&] { FillDisk(); }}};
    if (has_namespaces()) {
      kinds.emplace_back("cut link", [&] { Cut(); });
    } else {
      std::cout << "no link is cut, since network namespaces need root and iproute2\n";
    }
    Inflict(kinds, faults, [&] { Recover(); });
    Stop(job_);
    ResumeAloneAndExpectUnbroken(kJob);
  }

 private:
  static constexpr const char* kJob =
      " --set train.eval_every_steps=4 --set checkpoint.every_steps=7 --set "
      "cluster.max_restarts=1e6"
      " --set cluster.heartbeat_timeout=1s";

  void StopAll() override { job_.clear(); }

  // Starts each machine that is not running, as a scheduler would, until all ranks make a step. The
  // drill keeps the job from taking the cores.
  void Recover() {
    const absl::Time start = absl::Now();
    WaitUntil([&] {
      for (const char* host : {"a", "b", "c"}) {
        std::unique_ptr<Process>& launcher = job_[host];
        if (launcher && IsAlive(launcher->pid())) continue;
        if (launcher) ExpectClearEnd(*launcher);
        SetVariable("LD_PRELOAD", "./disk.so");
        launcher = Start(host, absl::StrCat("train job.yaml --resume --output run -n 1", kJob,
                                            kEndless, " --drill slow:rank=0,ms=40"));
        SetVariable("LD_PRELOAD", std::nullopt);
      }
      return HasSteppedSince(start) && Events("membership").back()["ranks"].size() == 3;
    });
  }

  static void ExpectClearEnd(Process& launcher) {
    const Result result = launcher.Wait();
    EXPECT_THAT(result.code, testing::AnyOf(1, 75)) << result.err;
    EXPECT_THAT(result.err,
                testing::ContainsRegex(
                    "is saved in|keeps the run folder|this machine|another job|stopped by"));
  }

  // The others keep the state until a is started again.
  void LoseCoordinator() {
    KillWithWorkers(job_["a"]);
    SleepUpTo(500);
  }

  void LoseCoordinatorAndStop() {
    KillWithWorkers(job_["a"]);
    const int64_t reached = LastStep();
    for (const char* host : {"b", "c"}) kill(job_[host]->pid(), SIGTERM);
    for (const char* host : {"b", "c"}) {
      const Result result = job_.extract(host).mapped()->Wait();
      EXPECT_EQ(result.code, 75) << result.err;
    }
    EXPECT_GE(SavedStep("run"), reached - 1);
  }

  // The disk has room again once a save has failed, whether a periodic one or that of a stop.
  void FillDisk() {
    const auto failures = [&] {
      int count = 0;
      for (const auto& [host, launcher] : job_)
        count += CountOf("No space left", launcher->ErrorsSoFar());
      return count;
    };
    const int earlier = failures();
    const int64_t reached = LastStep();
    const bool stops = Draw(2) == 0;
    WriteText("disk-is-full", "");
    if (stops) kill(job_["a"]->pid(), SIGTERM);
    WaitUntil([&] { return failures() > earlier; });
    SleepUpTo(600);
    std::filesystem::remove("disk-is-full");
    if (!stops) return;
    ExpectAllExit(job_, 75);
    EXPECT_GE(SavedStep("run"), reached);
  }

  // The coordinator makes a machine wait longer after each cut, so the job is then begun anew.
  void Cut() {
    const int directions = 1 + Draw(3);
    if ((directions & 1) != 0) CutLink("b", "c");
    if ((directions & 2) != 0) CutLink("c", "b");
    AwaitWords(*job_["a"], "the link between");
    AwaitGroup(0, 2);
    if ((directions & 1) != 0) MendLink("b", "c");
    if ((directions & 2) != 0) MendLink("c", "b");
    if (Draw(2) == 0) Recover();
    kill(job_["a"]->pid(), SIGTERM);
    for (const auto& [host, launcher] : std::exchange(job_, {})) ExpectClearEnd(*launcher);
  }

  Job job_;
};

// Three machines of two ranks share the folder "run". No fault takes more than one machine's ranks,
// so none may cost more than a step.
class ChaosWithShards : public Chaos {
 protected:
  void RunJob(int faults) {
    Build(Network::kEither);
    coordinator_ = StartCoordinator();
    const auto any_host = [&] { return std::string(1, static_cast<char>('a' + Draw(3))); };
    const FaultKinds kinds = {
        {"killed worker", [&] { Signal(*job_[any_host()], 1, SIGKILL); }},
        {"killed rank 0", [&] { kill(WorkerPids().front(), SIGKILL); }},
        {"frozen worker", [&] { Signal(*job_[any_host()], 1, SIGSTOP); }},
        {"all workers of a machine killed", [&] { Signal(*job_[any_host()], 2, SIGKILL); }},
        {"worker killed during a recovery",
         [&] {
           const std::string host = any_host();
           Signal(*job_[host], 1, SIGKILL);
           SleepUpTo(100);
           Signal(*job_[host], 2, SIGKILL);
         }},
        {"lost machine", [&] { KillWithWorkers(job_[any_host()]); }}};
    Inflict(kinds, faults, [&] { Recover(); });
    Stop(job_);
    const Floats steps = Field("step", "step");
    int repeats = 0;
    for (size_t i = 1; i < steps.size(); ++i) {
      ASSERT_GE(steps[i], steps[i - 1]);
      repeats += steps[i] == steps[i - 1] ? 1 : 0;
    }
    std::cout << steps.back() << " steps, of which " << repeats << " were repeated\n";
    for (const Json& fault : Events("fault"))
      EXPECT_THAT(fault.at("kind"), testing::AnyOf("rank_lost", "stall")) << fault;
    ResumeAloneAndExpectUnbroken(kJob);
  }

 private:
  static constexpr const char* kJob =
      " --set train.eval_every_steps=4 --set checkpoint.every_steps=7 --set train.ema_decay=0.9"
      " --set cluster.max_restarts=1e6 --set cluster.heartbeat_timeout=1500ms";

  void StopAll() override {
    job_.clear();
    coordinator_.reset();
  }

  // Starts each machine that is not running, and waits for a step of six new or living ranks.
  void Recover() {
    const absl::Time start = absl::Now();
    WaitUntil([&] {
      for (const char* host : {"a", "b", "c"}) {
        std::unique_ptr<Process>& launcher = job_[host];
        if (launcher && !IsAlive(launcher->pid()))
          throw std::runtime_error("the job ended: " + launcher->Wait().err);
        if (launcher) continue;
        launcher = Start(
            host,
            absl::StrCat("train job.yaml --resume --output run -n 2 --nodes 2:3 --coordinator ",
                         Address(), kJob, kEndless,
                         " --set train.shard=true --drill slow:rank=0,ms=20"));
      }
      return HasSteppedSince(start) && Generation() > generation_ && WorkerPids().size() == 6 &&
             std::ranges::all_of(WorkerPids(), IsAlive);
    });
    generation_ = Generation();
  }

  Job job_;
  std::unique_ptr<Process> coordinator_;
  int64_t generation_ = 0;
};

TEST_F(ChaosWithShards, TheResultIsAnUndisturbedRuns) {
  RunSideBySide(IsLongRun() ? 2 : 1, IsLongRun() ? 150 : 6, /*first_turn=*/0,
                [this](int faults) { RunJob(faults); });
}

TEST_F(ChaosOnOneMachine, TheResultIsAnUndisturbedRuns) {
  RunSideBySide(IsLongRun() ? 2 : 1, IsLongRun() ? 175 : 12, /*first_turn=*/0,
                [this](int faults) { RunJob(faults); });
}

TEST_F(ChaosInACluster, TheResultIsAnUndisturbedRuns) {
  RunSideBySide(IsLongRun() ? 5 : 1, IsLongRun() ? 30 : 4, /*first_turn=*/1,
                [this](int faults) { RunJob(faults); });
}

}  // namespace
}  // namespace lockstep::test
