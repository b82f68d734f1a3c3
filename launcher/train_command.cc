#include <filesystem>

#include "core/base/hash.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "launcher/commands.h"
#include "launcher/run/resumption.h"
#include "launcher/run/training_run.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

fs::path OutputFolder(const JobOptions& job, const TrainOptions& options) {
  if (!options.output.empty()) return options.output;
  return job.IsRunFolder() ? fs::path(job.job) : "runs" / fs::path(job.job).stem();
}

// Training a run folder into another starts from its weights; into itself, it does not.
RunWeights WeightsBroughtAlong(const JobOptions& job, const fs::path& output) {
  std::error_code ignored;
  return fs::equivalent(job.job, output, ignored) ? RunWeights::kIgnored : RunWeights::kRequired;
}

struct PreparedRun {
  RunFolder folder;
  Resumption resumption;
  CheckedJob checked;
  std::map<std::string, std::string> fingerprints;
};

// Writes nothing.
absl::StatusOr<PreparedRun> Prepare(Registry& registry, const JobOptions& job,
                                    const TrainOptions& options) {
  using enum RunFolder::IfTaken;
  const fs::path output = OutputFolder(job, options);
  LS_TRY_ASSIGN(JobFile file, LoadJob(registry, job, WeightsBroughtAlong(job, output)));
  PreparedRun run;
  LS_TRY_ASSIGN(run.folder, RunFolder::Open(output, options.resume      ? kResume
                                                    : options.overwrite ? kOverwrite
                                                                        : kRefuse));
  if (options.resume) {
    LS_TRY_ASSIGN(run.resumption, Resumption::Find(registry, run.folder, file));
  }
  LS_TRY_ASSIGN(run.checked, CheckJob(registry, std::move(file), job, Mode::kTraining));
  run.fingerprints = run.checked.plan->FingerprintData();
  LS_TRY(run.resumption.Check(*run.checked.plan, run.fingerprints));
  return run;
}

void Announce(const PreparedRun& run, const TrainOptions& options) {
  const JobPlan& plan = *run.checked.plan;
  int64_t parameters = 0;
  for (const LayerSummary& layer : plan.model().layers) parameters += layer.parameters;
  std::cerr << "Training " << Plural(parameters, "parameter") << " for "
            << Plural(plan.total_steps(), "step") << " on " << run.checked.DescribeRanks() << "\n";
  if (const std::optional<Checkpoint>& checkpoint = run.resumption.checkpoint()) {
    std::cerr << "Resuming after step " << checkpoint->position().steps << " from "
              << checkpoint->folder().string() << "\n";
  } else {
    if (options.resume) {
      std::cerr << "Nothing to resume in " << run.folder.path().string()
                << ": starting from step 1\n";
    }
    if (!plan.job().model.weights.empty())
      std::cerr << "Starting from " << plan.job().model.weights << "\n";
  }
  PrintNotes(run.resumption.Notes(plan));
  PrintNotes(plan.model().notes);
}

ExitCode SayItHasFinished(const PreparedRun& run) {
  for (const auto& damage : run.resumption.damaged())
    std::cerr << "Warning: " << damage.message << "\n";
  PrintNotes(run.resumption.Notes(*run.checked.plan));
  std::cerr << run.folder.path().string()
            << " has already finished; to go on, raise train.steps or train.epochs\n";
  return ExitCode::kDone;
}

ExitCode Train(PreparedRun& run, const TrainOptions& options, SignalWatch& signals) {
  Launch launch = run.checked.MakeLaunch();
  const std::optional<Checkpoint>& checkpoint = run.resumption.checkpoint();
  launch.worker.run = checkpoint ? checkpoint->provenance().run : FormatHash(FreshNonce());
  launch.worker.fingerprints = run.fingerprints;
  Strings inputs;
  for (const auto& [path, file] : run.checked.files.descriptors()) inputs.push_back(path);
  if (const absl::Status begun = run.folder.Begin(launch.job_text, inputs); !begun.ok()) {
    run.folder.RemoveUnfinishedFiles();
    return Complain(ExitCode::kBadInput, begun);
  }
  Announce(run, options);
  TrainingRun training(run.checked, run.folder);
  for (const auto& damage : run.resumption.damaged()) training.SetAside(damage);
  run.resumption = {};  // Its maps would keep pruned files on the disk.
  return training.Run(std::move(launch), signals);
}

}  // namespace

ExitCode TrainCommand(Registry& registry, const JobOptions& job, const TrainOptions& options) {
  ExitOnStopSignals(static_cast<int>(ExitCode::kStopped));
  absl::StatusOr<PreparedRun> run = Prepare(registry, job, options);
  if (!run.ok()) return Refuse(run.status());
  if (run->resumption.IsFinished(*run->checked.plan)) return SayItHasFinished(*run);
  absl::StatusOr<SignalWatch> signals = SignalWatch::Create();
  return signals.ok() ? Train(*run, options, *signals)
                      : Complain(ExitCode::kFailed, signals.status());
}

}  // namespace lockstep
