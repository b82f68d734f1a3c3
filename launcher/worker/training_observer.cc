#include "launcher/worker/training_observer.h"

#include <unistd.h>

#include <array>

#include "core/base/fault.h"
#include "core/base/text.h"
#include "launcher/protocol/events.h"
#include "launcher/system/log.h"
#include "launcher/system/process.h"
#include "launcher/system/signals.h"

namespace lockstep {

void TrainingObserver::BeginGroup(const RankContext& rank, Profiler* profiler, bool is_reporter) {
  rank_ = &rank;
  profiler_ = profiler;
  is_reporter_ = is_reporter;
}

void TrainingObserver::EndGroup() {
  timed_step_.reset();
  rank_ = nullptr;
  profiler_ = nullptr;
}

absl::Status TrainingObserver::OnShardLost(bool has_loaded) {
  std::string text = "both owners of a shard of the state were lost";
  if (replica_.position_if_any()) {
    absl::StrAppend(&text, "; going on from step ", steps() + 1);
    if (steps() > 0)
      absl::StrAppend(&text, " with the last ", has_loaded ? "checkpoint" : "snapshot");
  }
  Log(text);
  return is_reporter_ ? parts_.launcher.Notify(notice::Note{text}) : absl::OkStatus();
}

void TrainingObserver::OnSynchronized() { parts_.activity.SetStep(steps()); }

void TrainingObserver::OnFallback(const Fallback& fallback) {
  parts_.launcher.AddRecord(FallbackEvent(fallback, rank_->rendezvous.size()));
}

void TrainingObserver::OnReady() {
  Log("ready after ", Plural(steps(), "step"));
  stragglers_.StartGroup();
  if (profiler_ != nullptr) profiler_->Plan(steps(), plan_.total_steps(), rank_->rendezvous.size());
}

absl::StatusOr<Votes> TrainingObserver::Vote() {
  if (const std::optional<std::string> signal =
          stop_is_asked_ ? std::nullopt : PendingStopSignal()) {
    stop_is_asked_ = true;
    LS_TRY(parts_.launcher.Notify(notice::StopAsked{*signal}));
  }
  Votes votes = {.stop = stop_is_asked_ && !parts_.config.departs,
                 .regroup = parts_.coordinator.newcomer_waits(),
                 .depart = stop_is_asked_ && parts_.config.departs};
  stragglers_.AddWork(votes);
  return votes;
}

absl::Status TrainingObserver::OnBallot(const Votes& sum) {
  if (profiler_ == nullptr || !profiler_->IsDue(steps(), /*is_stopping=*/sum.stop > 0))
    return absl::OkStatus();
  LS_TRY_ASSIGN(std::vector<RankProfile> profiles, profiler_->Collect(*rank_, replica_.stream()));
  if (profiles.empty() || !is_reporter_) return absl::OkStatus();
  return parts_.launcher.Notify(notice::Profiles{std::move(profiles)});
}

absl::Status TrainingObserver::BeforeStep(int64_t step) {
  start_ = Clock::now();
  waited_before_ = parts_.activity.time_in_collectives();
  parts_.activity.Enter(Activity::Phase::kStep);
  parts_.activity.SetStep(step);
  if (profiler_ != nullptr) profiler_->TimeStep(step, timed_step_);
  if (!previous_end_) previous_end_ = start_;
  const Buffer& state = replica_.variables().region().buffer();
  const Buffer shards =
      replica_.shards() != nullptr ? replica_.shards()->set().region().buffer() : Buffer();
  const size_t weights = std::min(plan_.layout().weights_bytes(), state.size());
  return parts_.fault_injector.BeforeStep(
      step, replica_.stream(),
      std::array{shards, state.Slice(0, weights), replica_.frozen().buffer(),
                 state.Slice(weights, state.size() - weights)});
}

absl::Status TrainingObserver::OnGradient(Stream& stream, Region& gradient) {
  return parts_.fault_injector.OnGradient(stream, gradient);
}

void TrainingObserver::OnStep(const StepReport& report) {
  const Clock::time_point end = Clock::now();
  parts_.launcher.AddRecord(
      StepEvent(report, absl::FromChrono(end - std::exchange(*previous_end_, end))));
  const absl::Duration waited = parts_.activity.time_in_collectives() - waited_before_;
  const Share share =
      plan_.split(Mode::kTraining).ShareOf(rank_->communicator.rank(), rank_->communicator.size());
  stragglers_.RecordWork(absl::FromChrono(end - start_) - waited,
                         share.Samples(report.samples).size());
}

absl::Status TrainingObserver::AfterStep(const StepReport& report, const Votes& own,
                                         const Votes& sum) {
  Communicator& communicator = rank_->communicator;
  if (!report.skipped.ok()) {
    parts_.launcher.AddRecord(
        FindingEvent(report.skipped, report.step, "skip", "all ranks skip the step"));
  }
  if (const std::optional<std::string> slow =
          stragglers_.CheckSlow(own, sum, communicator.size())) {
    const int self = communicator.rank();
    const std::string text =
        absl::StrCat("rank ", self, " (pid ", getpid(), " on ", HostName(), ") ", *slow);
    LS_TRY(parts_.launcher.Notify(notice::Finding{
        report.step, AsFault(fault::kStall, absl::DeadlineExceededError(text), std::array{self})}));
  }
  LS_TRY_ASSIGN(const auto pace, stragglers_.Tally(report.step - 1, own, sum, communicator));
  if (pace) parts_.launcher.AddRecord(PaceEvent(*pace));
  // A step's span must hold the spans of all its kernels.
  if (timed_step_ && timed_step_->is_recorded()) LS_TRY(replica_.stream().Synchronize());
  timed_step_.reset();
  return absl::OkStatus();
}

void TrainingObserver::BeforeEvaluation() {
  parts_.activity.Enter(Activity::Phase::kEvaluation);
  start_ = Clock::now();
}

void TrainingObserver::OnEvaluation(const EvalReport& report) {
  if (previous_end_) *previous_end_ += Clock::now() - start_;
  Log("evaluated after step ", report.step, ": ", FormatEval(report));
  parts_.launcher.AddRecord(EvalEvent(report));
}

void TrainingObserver::BeforeSave() { parts_.activity.Enter(Activity::Phase::kSave); }

}  // namespace lockstep
