// Kills and freezes at random moments, after which the result must be an undisturbed run's.
// `./dev chaos` runs the long version.

#include <csignal>
#include <set>

#include "absl/time/clock.h"
#include "tests/support/reproducible_job.h"

namespace lockstep::test {
namespace {

constexpr int kRanks = 3;
// Evaluation and saves are frequent, so that faults often land in them. The wide layer makes steps
// long enough for the undisturbed run to be short.
constexpr const char* kJob =
    "--set model.layers.0.out_channels=200 --set train.eval_every_steps=4 "
    "--set checkpoint.every_steps=3 --set checkpoint.best.metric=loss "
    "--set cluster.heartbeat_timeout=500ms --set cluster.max_restarts=1e6";

class Chaos : public ReproducibleJob {
 protected:
  enum Fault { kKill, kFreeze, kTwoAtOnce, kDuringRecovery, kAllWorkers, kWholeJob, kKinds };

  int Draw(int limit) { return static_cast<int>(random_() % limit); }
  void SleepUpTo(int milliseconds) {
    absl::SleepFor(absl::Microseconds(Draw(1000 * milliseconds)));
  }

  void Launch() {
    launcher_ = std::make_unique<Process>(
        Resume(kRanks, absl::StrCat(kJob, " --set train.steps=1e9 --set cluster.communicator=",
                                    Draw(2) == 0 ? "host" : "tcp")));
  }

  // Waits for a step that was made after this call.
  void AwaitProgress() const {
    const double now = absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch());
    WaitUntil([&] {
      if (!IsAlive(launcher_->pid()))
        throw std::runtime_error("the job ended: " + launcher_->ErrorsSoFar());
      const Json last = LastEvent();
      return !last.is_null() && last["event"] == "step" && last["time"] > now;
    });
  }

  // Gives those that it signalled, which may still be starting.
  std::vector<pid_t> Signal(size_t count, int signal) {
    std::vector<pid_t> victims = ChildrenOf(launcher_->pid());
    std::ranges::shuffle(victims, random_);
    victims.resize(std::min(count, victims.size()));
    for (const pid_t pid : victims) kill(pid, signal);
    signals_ += static_cast<int>(victims.size());
    return victims;
  }

  void Inflict(Fault fault) {
    ++inflicted_[fault];
    if (fault == kWholeJob) {
      const std::vector<pid_t> workers = ChildrenOf(launcher_->pid());
      launcher_.reset();
      WaitUntil([&] { return std::ranges::none_of(workers, IsAlive); });
      ++signals_;
      return Launch();
    }
    if (fault != kFreeze)
      Signal(fault == kAllWorkers ? kRanks : fault == kTwoAtOnce ? 2 : 1, SIGKILL);
    if (fault == kDuringRecovery) {
      SleepUpTo(30);
      Signal(1, SIGKILL);
    } else if (fault == kFreeze) {  // It wakes before, about when, or after it is evicted.
      const std::vector<pid_t> frozen = Signal(1, SIGSTOP);
      absl::SleepFor(absl::Milliseconds(300 + Draw(400)));
      for (const pid_t pid : ChildrenOf(launcher_->pid())) {
        if (std::ranges::count(frozen, pid) > 0) kill(pid, SIGCONT);
      }
    }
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

  std::mt19937_64 random_ = SeededRandom();
  std::unique_ptr<Process> launcher_;
  std::map<Fault, int> inflicted_;
  int signals_ = 0;
};

TEST_F(Chaos, TheResultIsAnUndisturbedRuns) {
  const int faults = IsLongRun() ? 300 : 20;
  Launch();
  // A short run goes on until every phase has been hit.
  int done = 0;
  for (; done < faults || (done < faults + 200 && !AllPhasesAreHit()); ++done) {
    AwaitProgress();
    SleepUpTo(150);
    const int kind = done < kKinds ? done : Draw(kKinds + 2);
    Inflict(kind < kKinds ? static_cast<Fault>(kind) : kKill);
  }
  AwaitProgress();
  StopAndExpectUnbroken(*launcher_, kJob);
  ExpectAtMostOneStepRepeatedWhileARankSurvives();
  EXPECT_TRUE(AllPhasesAreHit());
  for (const Json& fault : Events("fault"))
    EXPECT_THAT(fault.at("kind"), testing::AnyOf("rank_lost", "stall")) << fault;
  EXPECT_THAT(CheckpointNames(),
              testing::AllOf(testing::SizeIs(3), testing::Each(testing::SizeIs(13))));
  std::cout << done << " faults (" << signals_ << " kills and freezes), of which "
            << inflicted_[kTwoAtOnce] << " hit two at once, " << inflicted_[kAllWorkers]
            << " all workers and " << inflicted_[kWholeJob]
            << " the whole job\nlost workers by phase: " << Json(PhasesHit()) << "\n";
}

}  // namespace
}  // namespace lockstep::test
