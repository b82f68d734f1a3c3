#include "launcher/commands.h"
#include "launcher/events.h"

namespace lockstep {
namespace {

absl::StatusOr<CheckedJob> CheckEvaluation(const Registry& registry, const JobOptions& job) {
  LS_TRY_ASSIGN(JobFile file, LoadJob(registry, job, RunWeights::kRequired));
  LS_TRY_ASSIGN(CheckedJob checked,
                CheckJob(registry, std::move(file), job.ranks, Mode::kEvaluation));
  if (checked.file.job.model.weights.empty() && !checked.plan->model().variables.empty()) {
    return Invalid(job.job, " names no weights to evaluate; give a run folder, or pass --weights");
  }
  return checked;
}

struct EvalObserver : JobObserver {
  absl::Status OnRecord(const std::string& line) override {
    report = ParseEvent(line).eval;
    return absl::OkStatus();
  }
  void OnFault(absl::Time, const decision::Survived& fault, const Strings&) override {
    std::cerr << WarningOf(fault) << "\n";
  }

  std::optional<EvalReport> report;
};

absl::StatusOr<EvalReport> Evaluate(const CheckedJob& checked) {
  LS_TRY_ASSIGN(SignalWatch signals, SignalWatch::Create());
  EvalObserver observer;
  LS_TRY_ASSIGN(const Outcome outcome, Supervise(checked.MakeLaunch(), signals, observer));
  if (outcome.stop_signal) return absl::CancelledError("stopped by " + *outcome.stop_signal);
  if (outcome.ending->failure) return outcome.ending->failure->status;
  CHECK(observer.report.has_value());
  return *observer.report;
}

}  // namespace

ExitCode EvalCommand(const Registry& registry, const JobOptions& job, const EvalOptions& options) {
  const absl::StatusOr<CheckedJob> checked = CheckEvaluation(registry, job);
  if (!checked.ok()) return Complain(ExitCode::kBadInput, checked.status());
  PrintNotes(checked->plan->model().notes);
  const absl::StatusOr<EvalReport> report = Evaluate(*checked);
  if (!report.ok()) return Complain(ExitCode::kFailed, report.status());
  std::cout << (options.json ? FormatEvalAsJson(*report) : FormatEval(*report)) << "\n";
  return ExitCode::kDone;
}

}  // namespace lockstep
