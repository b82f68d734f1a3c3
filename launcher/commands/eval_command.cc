#include "core/state/stored_weights.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/without_folder.h"
#include "launcher/preflight/facts.h"
#include "launcher/protocol/events.h"
#include "launcher/run/result.h"

namespace lockstep {
namespace {

absl::StatusOr<CheckedJob> CheckEvaluation(Registry& registry, const JobOptions& job) {
  LS_TRY_ASSIGN(JobFile file, LoadJob(registry, job, RunWeights::kRequired));
  LS_TRY_ASSIGN(CheckedJob checked, CheckJob(registry, std::move(file), job, Mode::kEvaluation));
  if (!StoredWeights::AreNamedBy(checked.file.job.model) &&
      !checked.plan->model().variables.empty()) {
    return Invalid(job.job, " names no weights to evaluate; give a run folder, or pass --weights");
  }
  return checked;
}

absl::StatusOr<EvalReport> Evaluate(const CheckedJob& checked, Machine& machine) {
  std::optional<EvalReport> report;
  LS_TRY(RunWithoutFolder(checked.MakeWorkerSpec(), machine, [&](const Record& record) {
    if (const auto* eval = EventIn<EvalReport>(record)) report = *eval;
  }));
  if (!report)
    return absl::UnavailableError("this machine's ranks were lost; the others have the result");
  return *report;
}

}  // namespace

ExitCode EvalCommand(Registry& registry, const JobOptions& job, const EvalOptions& options) {
  absl::StatusOr<CheckedJob> checked = CheckEvaluation(registry, job);
  if (!checked.ok()) return PrintSetupError(checked.status());
  const auto fingerprints = job.placement.is_cluster() ? checked->plan->FingerprintData()
                                                       : std::map<std::string, std::string>();
  const auto machine = JoinWithoutFolder(
      registry, JoinRequestOf(registry, *checked, checked->file.resolved, fingerprints), *checked);
  if (!machine.ok()) return PrintSetupError(machine.status());
  SayWhichWeights(checked->file.job.model);
  PrintNotes(checked->plan->model().notes);
  const absl::StatusOr<EvalReport> report = Evaluate(*checked, **machine);
  if (!report.ok()) return PrintError(ExitCode::kFailed, report.status());
  std::cout << (options.json ? FormatEvalAsJson(*report) : FormatEval(*report)) << "\n";
  return ExitCode::kDone;
}

}  // namespace lockstep
