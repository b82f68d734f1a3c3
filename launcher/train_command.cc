#include <filesystem>

#include "core/base/text.h"
#include "launcher/commands.h"
#include "launcher/events.h"
#include "launcher/progress.h"
#include "launcher/run_folder.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

fs::path OutputFolder(const JobOptions& job, const TrainOptions& options) {
  if (!options.output.empty()) return options.output;
  return job.IsRunFolder() ? fs::path(job.job) : "runs" / fs::path(job.job).stem();
}

// Training a run folder into another starts from its weights; into itself, it starts over.
RunWeights WeightsBroughtAlong(const JobOptions& job, const fs::path& output) {
  std::error_code ignored;
  return fs::equivalent(job.job, output, ignored) ? RunWeights::kIgnored : RunWeights::kRequired;
}

void Announce(const CheckedJob& checked) {
  const JobPlan& plan = *checked.plan;
  int64_t parameters = 0;
  for (const LayerSummary& layer : plan.model().layers) parameters += layer.parameters;
  std::cerr << "Training " << Plural(parameters, "parameter") << " for "
            << Plural(plan.total_steps(), "step") << " on " << checked.DescribeRanks() << "\n";
  if (!plan.job().model.weights.empty()) {
    std::cerr << "Starting from " << plan.job().model.weights << "\n";
  }
  PrintNotes(plan);
}

class TrainingRun {
 public:
  TrainingRun(const CheckedJob& checked, RunFolder& folder) : checked_(checked), folder_(folder) {}

  absl::Status Run() {
    const absl::Status status = TrainAndPublish();
    const absl::Status recorded = folder_.AppendEvent(EndEvent(last_step_, end_));
    folder_.RemoveUnfinishedFiles();
    if (folder_.keeps_earlier_run()) {
      return {status.code(), absl::StrCat(status.message(), "; the earlier run is unchanged")};
    }
    LS_TRY(status);
    LS_TRY(recorded);
    if (last_eval_) std::cout << "Final evaluation: " << FormatEval(*last_eval_) << "\n";
    std::cout << "Saved " << folder_.model_path() << "\n";
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Outcome> Train() {
    Launch launch = checked_.MakeLaunch();
    launch.model_path = folder_.unpublished_model_path();
    for (int rank = 0; rank < launch.membership.ranks; ++rank) {
      launch.log_paths.push_back(folder_.LogPath(rank));
    }
    Progress progress(std::cerr, StandardErrorColumns, checked_.plan->total_steps());
    return Supervise(launch, [&](const std::string& line) -> absl::Status {
      const ParsedEvent event = ParseEvent(line);
      if (event.step) {
        LS_TRY(folder_.ReplaceEarlierRun());
        last_step_ = event.step->step;
        progress.AddStep(*event.step, event.seconds);
      }
      if (event.eval) {
        last_eval_ = event.eval;
        progress.PrintLine(
            absl::StrCat("eval at step ", event.eval->step, ": ", FormatEval(*event.eval)));
      }
      return folder_.AppendEvent(line);
    });
  }

  absl::Status TrainAndPublish() {
    LS_TRY_ASSIGN(const Outcome outcome, Train());
    if (outcome.stop_signal) {
      end_ = EndStatus::kStopped;
      return absl::CancelledError(absl::StrCat("stopped by ", *outcome.stop_signal, " after step ",
                                               last_step_, "; no weights were saved"));
    }
    if (outcome.failure) {
      folder_.AppendEvent(FaultEvent(*outcome.failure)).IgnoreError();
      return outcome.failure->status;
    }
    LS_TRY(folder_.PublishModel());
    end_ = EndStatus::kDone;
    return absl::OkStatus();
  }

  const CheckedJob& checked_;
  RunFolder& folder_;
  int64_t last_step_ = 0;
  std::optional<EvalReport> last_eval_;
  EndStatus end_ = EndStatus::kFailed;
};

}  // namespace

ExitCode TrainCommand(const Registry& registry, const JobOptions& job,
                      const TrainOptions& options) {
  const fs::path output = OutputFolder(job, options);
  const auto checked = CheckJob(registry, job, Mode::kTraining, WeightsBroughtAlong(job, output));
  if (!checked.ok()) return Complain(ExitCode::kBadInput, checked.status());

  RunFolder::Options folder_options = {.overwrite = options.overwrite};
  for (const auto& [path, file] : checked->files.descriptors()) {
    folder_options.inputs.push_back(path);
  }
  auto folder = RunFolder::Create(output, checked->MakeLaunch().job_text, folder_options);
  if (!folder.ok()) return Complain(ExitCode::kBadInput, folder.status());

  Announce(*checked);
  const absl::Status status = TrainingRun(*checked, *folder).Run();
  return status.ok() ? ExitCode::kDone : Complain(ExitCode::kFailed, status);
}

}  // namespace lockstep
