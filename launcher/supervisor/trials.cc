#include "launcher/supervisor/trials.h"

#include "core/collective/link_check.h"
#include "launcher/protocol/encoding.h"
#include "launcher/protocol/events.h"
#include "launcher/protocol/rejections.h"

namespace lockstep {
namespace {

// The one record of a trial is its verdict.
class Trial : public JobObserver {
 public:
  explicit Trial(JobObserver& job) : job_(job) {}

  // Gives how the job ends, if a signal or a full device ends it here.
  std::optional<Outcome> Run(WorkerSpec spec, const std::string& communicator, Machine& machine) {
    spec.round.min_ranks.reset();
    spec.round.max_restarts = 0;
    spec.worker.task = TaskKind::kTrial;
    spec.worker.communicators = {communicator};
    spec.timeout = TrialTimeout();
    // A process may be lost for reasons that have nothing to do with the links.
    for (int attempt = 0; attempt < 2 && !verdict_; ++attempt) {
      const absl::StatusOr<Outcome> outcome = Supervise(spec, machine, *this);
      mishap_.Update(outcome.status());
      if (!outcome.ok()) break;
      if (outcome->stop_signal) return Outcome{outcome->stop_signal, Ending()};
      if (const std::optional<Failure>& failure = outcome->ending->failure) {
        if (absl::IsResourceExhausted(failure->status)) return *outcome;
        mishap_.Update(failure->status);
      }
    }
    return std::nullopt;
  }

  absl::Status flaw() const {
    if (verdict_) return *verdict_;
    return AsFault(fault::kBadLink,
                   absl::DataLossError(mishap_.ok() ? "a rank was lost" : mishap_.message()));
  }

  absl::Status OnRecord(const Record& record) override {
    verdict_ = std::get<TrialVerdict>(record).flaw;
    return absl::OkStatus();
  }
  void OnFault(absl::Time, const decision::Survived& fault, const Strings&) override {
    mishap_.Update(fault.failure.status);
  }
  absl::Status OnAssignment(const Machine& machine) override { return job_.OnAssignment(machine); }
  void OnNote(const std::string& text) override { job_.OnNote(text); }
  void OnStall(absl::Time time, const Failure& stall) override { job_.OnStall(time, stall); }

 private:
  JobObserver& job_;
  std::optional<absl::Status> verdict_;
  absl::Status mishap_;
};

}  // namespace

absl::Duration TrialTimeout() { return 4 * LinkTimeout(); }

absl::StatusOr<Outcome> SuperviseAfterTrials(WorkerSpec spec, Machine& machine,
                                             JobObserver& observer) {
  Strings& ladder = spec.worker.communicators;
  if (machine.missed_round()) {  // The other machines have held the trials.
    LS_TRY_ASSIGN(const RoundPlan plan, DecodeMessage<RoundPlan>(*machine.missed_round()));
    if (plan.communicators.empty())
      return absl::InternalError("the job's round names no communicator");
    ladder = plan.communicators;
    return Supervise(spec, machine, observer);
  }
  std::string chosen;
  absl::Status rejections;
  for (const std::string& name : spec.to_try) {
    Trial trial(observer);
    if (std::optional<Outcome> end = trial.Run(spec, name, machine)) return *std::move(end);
    const absl::Status flaw = trial.flaw();
    if (flaw.ok()) {
      chosen = name;
      break;
    }
    if (absl::IsUnimplemented(flaw)) {  // And so are the later ones, of the same library.
      if (spec.communicator_is_named)
        return Invalid(flaw.message(), "; lower -n, or set cluster.communicator: auto");
      LS_TRY(observer.OnNotice(
          notice::Note{absl::StrCat(flaw.message(), ", so data goes through host memory")}));
      break;
    }
    AddRejection(rejections, name, flaw);
  }
  std::erase_if(ladder, [&](const std::string& name) {
    return name != chosen && std::ranges::count(spec.to_try, name) > 0;
  });
  if (ladder.empty()) {
    const Failure failure = {.kind = fault::kBadLink,
                             .ranks = FaultRanksOf(rejections),
                             .status = GiveUp(rejections, "", spec.communicator_is_named)};
    return Outcome{.ending = Ending{failure}};
  }
  if (!rejections.ok())
    LS_TRY(
        observer.OnRecord(FindingEvent(rejections, 0, "fall_back", "now using " + ladder.front())));
  return Supervise(spec, machine, observer);
}

}  // namespace lockstep
