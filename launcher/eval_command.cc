#include "launcher/commands.h"
#include "launcher/events.h"

namespace lockstep {
namespace {

absl::StatusOr<CheckedJob> CheckEvaluation(const Registry& registry, const JobOptions& job) {
  LS_TRY_ASSIGN(CheckedJob checked,
                CheckJob(registry, job, Mode::kEvaluation, RunWeights::kRequired));
  if (checked.file.job.model.weights.empty() && !checked.plan->model().variables.empty()) {
    return Invalid(job.job, " names no weights to evaluate; give a run folder, or pass --weights");
  }
  return checked;
}

absl::StatusOr<EvalReport> Evaluate(const CheckedJob& checked) {
  std::optional<EvalReport> report;
  LS_TRY_ASSIGN(const Outcome outcome,
                Supervise(checked.MakeLaunch(), [&](const std::string& line) {
                  if (const ParsedEvent event = ParseEvent(line); event.eval) report = event.eval;
                  return absl::OkStatus();
                }));
  if (outcome.stop_signal) return absl::CancelledError("stopped by " + *outcome.stop_signal);
  if (outcome.failure) return outcome.failure->status;
  CHECK(report.has_value());
  return *report;
}

}  // namespace

ExitCode EvalCommand(const Registry& registry, const JobOptions& job, const EvalOptions& options) {
  const absl::StatusOr<CheckedJob> checked = CheckEvaluation(registry, job);
  if (!checked.ok()) return Complain(ExitCode::kBadInput, checked.status());
  PrintNotes(*checked->plan);
  const absl::StatusOr<EvalReport> report = Evaluate(*checked);
  if (!report.ok()) return Complain(ExitCode::kFailed, report.status());
  std::cout << (options.json ? FormatEvalAsJson(*report) : FormatEval(*report)) << "\n";
  return ExitCode::kDone;
}

}  // namespace lockstep
