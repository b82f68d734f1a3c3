#ifndef LOCKSTEP_LAUNCHER_WORKER_TRAINING_OBSERVER_H_
#define LOCKSTEP_LAUNCHER_WORKER_TRAINING_OBSERVER_H_

#include <chrono>
#include <optional>

#include "core/train/session.h"
#include "launcher/worker/profiler.h"
#include "launcher/worker/straggler_detector.h"
#include "launcher/worker/task.h"

namespace lockstep {

// Connects a worker's training loop to the rest of the job. It brings signals and newcomers into
// the votes, sends metrics to the launcher, keeps `lockstep status` up to date, and serves drills
// and --profile.
class TrainingObserver : public SessionObserver {
 public:
  // The plan and the replica must outlive it.
  TrainingObserver(const WorkerParts& parts, const JobPlan& plan, Replica& replica)
      : parts_(parts), plan_(plan), replica_(replica) {}

  // Call these around each Session::Run. `profiler` may be null. With `is_reporter`, this rank is
  // the one that passes the group's profile and notes on to its launcher.
  void BeginGroup(const RankContext& rank, Profiler* profiler, bool is_reporter);
  void EndGroup();

  absl::Status OnShardLost(bool has_loaded) override;
  void OnSynchronized() override;
  void OnFallback(const Fallback& fallback) override;
  void OnReady() override;
  absl::StatusOr<Votes> Vote() override;
  absl::Status OnBallot(const Votes& sum) override;
  absl::Status BeforeStep(int64_t step) override;
  absl::Status OnGradient(Stream& stream, Region& gradient) override;
  void OnStep(const StepReport& report) override;
  absl::Status AfterStep(const StepReport& report, const Votes& own, const Votes& sum) override;
  void BeforeEvaluation() override;
  void OnEvaluation(const EvalReport& report) override;
  void BeforeSave() override;

 private:
  using Clock = std::chrono::steady_clock;

  int64_t steps() const { return replica_.position().steps; }

  const WorkerParts parts_;
  const JobPlan& plan_;
  Replica& replica_;
  StragglerDetector stragglers_;
  bool stop_is_asked_ = false;

  // These belong to the present group.
  const RankContext* rank_ = nullptr;
  Profiler* profiler_ = nullptr;
  bool is_reporter_ = false;
  std::optional<Timeline::Scope> timed_step_;

  Clock::time_point start_;       // Of the present step or evaluation.
  absl::Duration waited_before_;  // The time spent in collectives before the present step.
  // A step's time in the metrics runs from the previous step's end, and leaves out evaluations.
  std::optional<Clock::time_point> previous_end_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_TRAINING_OBSERVER_H_
