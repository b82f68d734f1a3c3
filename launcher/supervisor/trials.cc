#include "launcher/supervisor/trials.h"

#include "core/base/fault.h"
#include "core/collective/ladder.h"
#include "core/collective/link_check.h"
#include "launcher/protocol/encoding.h"
#include "launcher/protocol/events.h"

namespace lockstep {
namespace {

// Checks a communicator in a round of its own, whose workers are then discarded. Their one record
// is the verdict.
class Trial : public JobObserver {
 public:
  explicit Trial(JobObserver& job) : job_(job) {}

  // Gives the job's outcome if a signal or a lack of device memory ends the job during the trial.
  std::optional<Outcome> Run(WorkerSpec spec, const std::string& communicator, Machine& machine) {
    spec.round.min_ranks.reset();
    spec.round.is_sharded = false;
    spec.round.max_restarts = 0;
    spec.worker.task = TaskKind::kTrial;
    spec.worker.communicators = {communicator};
    spec.timeout = TrialTimeout();
    // A process may be lost for reasons that have nothing to do with the links.
    for (int attempt = 0; attempt < 2 && !verdict_; ++attempt) {
      const absl::StatusOr<Outcome> outcome = Supervise(spec, machine, *this);
      error_.Update(outcome.status());
      if (!outcome.ok()) break;
      if (outcome->stop_signal) return Outcome{outcome->stop_signal, Ending()};
      if (const std::optional<Failure>& failure = outcome->ending->failure) {
        if (absl::IsResourceExhausted(failure->status)) return *outcome;
        error_.Update(failure->status);
      }
    }
    return std::nullopt;
  }

  absl::Status flaw() const {
    if (verdict_ && verdict_->ok()) return *verdict_;
    if (verdict_) return AsFault(fault::kBadLink, *verdict_, FaultRanksOf(*verdict_));
    return AsFault(fault::kBadLink,
                   absl::DataLossError(error_.ok() ? "a rank was lost" : error_.message()));
  }

  absl::Status OnRecord(const Record& record) override {
    verdict_ = std::get<TrialVerdict>(record).flaw;
    return absl::OkStatus();
  }
  void OnFault(absl::Time, const decision::Survived& fault, const Strings&) override {
    error_.Update(fault.failure.status);
  }
  absl::Status OnAssignment(const Machine& machine) override { return job_.OnAssignment(machine); }
  void OnNote(const std::string& text) override { job_.OnNote(text); }
  void OnStall(absl::Time time, const Failure& stall) override { job_.OnStall(time, stall); }

 private:
  JobObserver& job_;
  std::optional<absl::Status> verdict_;
  absl::Status error_;
};

}  // namespace

absl::Duration TrialTimeout() { return 4 * LinkTimeout(); }

absl::StatusOr<Outcome> SuperviseAfterTrials(WorkerSpec spec, Machine& machine,
                                             JobObserver& observer) {
  Strings& names = spec.worker.communicators;
  if (machine.missed_round()) {  // The other machines have held the trials.
    LS_TRY_ASSIGN(const RoundPlan plan, DecodeMessage<RoundPlan>(*machine.missed_round()));
    if (plan.communicators.empty())
      return absl::InternalError("the job's round names no communicator");
    names = plan.communicators;
    return Supervise(spec, machine, observer);
  }
  const auto needs_trial = [&](const std::string& name) {
    return std::ranges::count(spec.to_try, name) > 0;
  };
  std::optional<absl::StatusOr<Outcome>> end;  // Set if the job ends during a trial.
  absl::Status
      absence;  // Set once the hardware is found absent, which holds for all that need a trial.
  const auto check = [&](const std::string& name) -> absl::Status {
    if (!needs_trial(name)) return absl::OkStatus();  // The workers check it themselves.
    if (!absence.ok()) return absence;
    Trial trial(observer);
    if (std::optional<Outcome> outcome = trial.Run(spec, name, machine))
      end.emplace(*std::move(outcome));
    absl::Status flaw = trial.flaw();
    if (!end && absl::IsUnimplemented(flaw)) {
      absence = flaw;
      const absl::Status told =
          spec.communicator_is_named
              ? Invalid(flaw.message(), "; lower -n, or set cluster.communicator: auto")
              : observer.OnNotice(notice::Note{
                    absl::StrCat(flaw.message(), ", so data goes through host memory")});
      if (!told.ok()) end.emplace(told);
    }
    return end ? absl::CancelledError() : flaw;
  };
  Ladder ladder(names, spec.communicator_is_named);
  absl::Status rejections;
  const absl::Status chosen = ladder.Choose(check, rejections);
  if (end) return *std::move(end);
  if (!chosen.ok()) {
    return Outcome{.ending = Ending{Failure{
                       .kind = fault::kBadLink, .ranks = FaultRanksOf(chosen), .status = chosen}}};
  }
  // The workers must not fall back on a communicator that has not passed a trial.
  std::erase_if(
      names, [&](const std::string& name) { return name != ladder.name() && needs_trial(name); });
  if (!rejections.ok()) {
    LS_TRY(
        observer.OnRecord(FindingEvent(rejections, 0, "fall_back", "now using " + ladder.name())));
  }
  return Supervise(spec, machine, observer);
}

}  // namespace lockstep
