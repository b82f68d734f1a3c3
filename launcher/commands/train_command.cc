#include <filesystem>

#include "core/base/text.h"
#include "core/data/open/saved_record.h"
#include "core/state/stored_weights.h"
#include "core/train/learnability.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/training_run.h"
#include "launcher/job_file/values.h"
#include "launcher/preflight/facts.h"
#include "launcher/preflight/graph_choice.h"
#include "launcher/preflight/hub.h"
#include "launcher/preflight/limits.h"
#include "launcher/preflight/reference_check.h"
#include "launcher/protocol/encoding.h"
#include "launcher/run/export.h"
#include "launcher/run/names.h"
#include "launcher/run/result.h"
#include "launcher/run/resumption.h"
#include "launcher/run/verify.h"
#include "launcher/system/signals.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kFinishedRunJoinTimeout = absl::Minutes(1);

// Training a run folder into another starts from its weights; into itself, it does not.
RunWeights WeightsBroughtAlong(const JobOptions& job, const fs::path& output) {
  std::error_code ignored;
  return fs::equivalent(job.job, output, ignored) ? RunWeights::kIgnored : RunWeights::kToTrainOn;
}

struct PreparedRun {
  RunFolder folder;
  Resumption resumption;
  CheckedJob checked;
  std::map<std::string, std::string> fingerprints;
  JoinRequest join_request;
};

absl::StatusOr<RunFolder> OpenFolder(const fs::path& path, const JobOptions& job,
                                     const TrainFlags& options) {
  using enum RunFolder::IfTaken;
  const RunFolder::IfTaken if_taken = options.resume      ? kResume
                                      : options.overwrite ? kOverwrite
                                                          : kRefuse;
  RunFolder folder(path, if_taken);
  if (options.resume) LS_TRY(VerifyRunToResume(path));
  // A cluster's machines lock the folder once they know the job's id.
  const bool is_cluster = job.placement.is_cluster();
  if (!is_cluster) LS_TRY(folder.LockIfUsed());
  if (!is_cluster || !FolderShare::IsMarked(path))  // A marked one may hold this job.
    LS_TRY(folder.output().Show(folder.CheckIsFree()));
  return folder;
}

// Checks the job and the folder. It writes nothing, except to restore a damaged file.
absl::StatusOr<PreparedRun> Prepare(Registry& registry, const JobOptions& job,
                                    const TrainFlags& options) {
  const fs::path output = options.output.empty() ? job.DefaultOutput() : fs::path(options.output);
  LS_TRY_ASSIGN(JobFile file, LoadJob(registry, job, WeightsBroughtAlong(job, output),
                                      options.overwrite ? "" : output));
  PreparedRun run;
  LS_TRY_ASSIGN(run.folder, OpenFolder(output, job, options));
  const YamlNode as_written = file.resolved;
  if (options.resume) {
    LS_TRY_ASSIGN(run.resumption, Resumption::Find(registry, run.folder, file));
  }
  LS_TRY(FetchHubFiles(file));
  if (!run.resumption.checkpoint()) LS_TRY(VerifyInputsFromRun(file.job));
  const std::optional<Checkpoint>& checkpoint = run.resumption.checkpoint();
  LS_TRY(ChooseGraph(job, {.checkpoint = checkpoint ? checkpoint->folder() : fs::path()}, file));
  LS_TRY_ASSIGN(run.checked, CheckJob(registry, std::move(file), job, Mode::kTraining));
  if (!checkpoint && HasReferenceBatch(run.checked.file.job.model))
    LS_TRY(RepeatReferenceBatch(registry, run.checked, run.checked.file.job.model));
  // If another machine may hold a checkpoint, only FollowLeader can tell that the run is new.
  if (!options.resume || !job.placement.is_cluster())
    LS_TRY(CheckNewRunCanLearn(*run.checked.plan));
  run.fingerprints = run.checked.plan->FingerprintData();
  LS_TRY(run.checked.files.health()->status());
  LS_TRY(run.resumption.Check(*run.checked.plan, run.fingerprints));

  run.join_request = JoinRequestOf(registry, run.checked, as_written, run.fingerprints);
  run.join_request.facts.push_back({"--profile", options.profile ? "on" : "off"});
  const Job& planned = run.checked.file.job;
  const StartingPoint own = {run.resumption.IsFinished(*run.checked.plan),
                             planned.start,
                             planned.train.micro_batch_size.value_or(0),
                             planned.train.auto_micro_batch_size.value_or(0),
                             planned.train.groups_follow_ranks,
                             RecordToOffer(*run.checked.plan)};
  run.join_request.starting_point = EncodeMessage(own);
  run.join_request.progress = own.is_finished ? INT64_MAX : own.position.steps;
  if (run.resumption.checkpoint())
    run.join_request.run = run.resumption.checkpoint()->provenance().run;
  return run;
}

// Gives the id by which several machines share a folder's lock.
std::optional<int64_t> JobIdOf(const PreparedRun& run, const JobAgreement& agreement) {
  if (!run.checked.placement.is_cluster() || agreement.job_id == 0) return std::nullopt;
  return agreement.job_id;
}

absl::Status FollowLeader(const Registry& registry, const Machine& machine,
                          const StartingPoint& start, PreparedRun& run) {
  LS_TRY(run.folder.LockIfUsed(JobIdOf(run, machine.assignment().agreement)));
  if (machine.placement().is_cluster() && !machine.missed_round())
    LS_TRY(run.folder.output().Show(run.folder.CheckIsFree()));
  JobFile& file = run.checked.file;
  file.job.start = start.position;
  TrainSpec& train = file.job.train;
  train.groups_follow_ranks = start.groups_follow_ranks;
  const auto adopt = [&](const char* key, int64_t size, std::optional<int64_t>& own) {
    if (size == 0) return;
    own = size;
    file.resolved.Find("train")->Put(WriteValue(Optional(key, ParamType::kInt), size));
  };
  adopt("micro_batch_size", start.micro_batch_size, train.micro_batch_size);
  adopt("auto_micro_batch_size", start.auto_micro_batch_size, train.auto_micro_batch_size);
  const DataRecord& own = run.checked.plan->data().record;
  const bool takes_record = !start.record.empty() && start.record != SummarizeRecord(own);
  if (takes_record) {
    LS_TRY(ReplaceSavedRecord(start.record, own, run.checked.files));
    file.job.data.resumes = true;
  }
  LS_TRY(AdoptAgreement(registry, machine.assignment().agreement, run.checked));
  if (takes_record) run.fingerprints = run.checked.plan->FingerprintData();
  LS_TRY(run.checked.files.health()->status());
  return machine.placement().is_cluster() ? CheckNewRunCanLearn(*run.checked.plan)
                                          : absl::OkStatus();
}

void Announce(const PreparedRun& run, const TrainFlags& options, const Machine& machine) {
  const JobPlan& plan = *run.checked.plan;
  int64_t parameters = 0;
  for (const LayerSummary& layer : plan.model().layers) parameters += layer.parameters;
  int64_t adapted = 0;
  for (const Variable& variable : plan.model().variables) {
    if (variable.is_adapter) adapted += variable.spec.elements();
  }
  std::cerr << "Training " << (adapted > 0 ? "LoRA's " + FormatCount(adapted) + " of " : "")
            << Plural(parameters, "parameter") << " for " << Plural(plan.total_steps(), "step")
            << " on " << run.checked.DescribeRanks() << "\n";
  const std::optional<Checkpoint>& checkpoint = run.resumption.checkpoint();
  const int64_t start = plan.job().start.steps;
  if (machine.missed_round()) {
    std::cerr << "The job is under way, and this machine joins it with "
              << Plural(run.checked.ranks, "rank") << "\n";
  } else if (start > (checkpoint ? checkpoint->position().steps : 0)) {
    std::cerr << "Resuming after step " << start << " from the checkpoint on "
              << machine.assignment().agreement.leader << "\n";
  } else if (checkpoint) {
    std::cerr << "Resuming after step " << checkpoint->position().steps << " from "
              << checkpoint->folder().string() << "\n";
  } else {
    if (options.resume) {
      std::cerr << "Nothing to resume in " << run.folder.name().string()
                << ": starting from step 1\n";
    }
    const ModelSpec& model = plan.job().model;
    if (StoredWeights::AreNamedBy(model))
      std::cerr << "Starting from " << DescribeWeights(model, "--set model.weights=") << "\n";
  }
  PrintNotes(run.resumption.Notes(plan));
  PrintNotes(run.checked.notes);
  if (!run.checked.outlives_ranks)
    PrintNotes(
        {"MPI cannot replace a rank: if one is lost the job ends, and --resume goes on from its "
         "last checkpoint"});
}

ExitCode SayItHasFinished(PreparedRun& run, const JobAgreement& agreement) {
  if (run.checked.placement.is_quiet()) return ExitCode::kDone;
  for (const auto& damage : run.resumption.damaged())
    std::cerr << "Warning: " << damage.message << "\n";
  PrintNotes(run.resumption.Notes(*run.checked.plan));
  const std::optional<Checkpoint>& last = run.resumption.checkpoint();
  const bool has_stopped_early = run.checked.file.job.train.early_stopping && last &&
                                 last->position().steps < run.checked.plan->total_steps();
  std::cerr << run.folder.name().string()
            << (run.resumption.IsFinished(*run.checked.plan) ? "" : " on " + agreement.leader)
            << " has already finished"
            << (has_stopped_early ? "\n" : "; to go on, raise train.steps or train.epochs\n");
  // The run may have been killed between saving its model and exporting it. One machine then
  // exports.
  const bool leads = agreement.leader.empty() || agreement.leader == HostName();
  OutputFolder& folder = run.folder.output();
  if (!leads) return ExitCode::kDone;
  const JobPlan& plan = *run.checked.plan;
  const bool restores = LacksFrozenFile(plan, folder.path());
  const bool exports = NeedsExport(plan, folder.path());
  if (!restores && !exports) return ExitCode::kDone;
  absl::Status mended = folder.Lock(JobIdOf(run, agreement));
  if (mended.ok() && restores) mended = RestoreFrozenFile(plan, folder);
  if (mended.ok() && exports) mended = ExportResult(plan, folder);
  return mended.ok() ? ExitCode::kDone : PrintError(ExitCode::kFailed, mended);
}

// The first save may be hours away, and then nothing is saved unless the frozen weights fit.
void WarnIfFrozenFileCannotFit(const JobPlan& plan, const OutputFolder& output) {
  const fs::path folder = output.path() / run_file::kCheckpoints;
  if (plan.frozen().empty() || Exists(folder / FrozenFileName(plan.frozen().seal()))) return;
  uint64_t bytes = 0;
  for (const auto& [name, source] : plan.frozen().File().tensors) bytes += source.spec.bytes();
  const std::optional<uint64_t> room = FreeDiskSpace(Exists(folder) ? folder : output.path());
  if (!room || *room >= bytes) return;
  std::cerr << "Warning: the first save writes " << FormatBytes(bytes) << " of frozen weights, but "
            << output.name().string() << " has " << FormatBytes(*room) << " free; make room\n";
}

ExitCode Train(PreparedRun& run, const TrainFlags& options, Machine& machine) {
  OutputFolder& output = run.folder.output();
  if (const absl::Status locked = output.Lock(JobIdOf(run, machine.assignment().agreement));
      !locked.ok()) {
    return PrintSetupError(locked);
  }
  if (!output.lock_warning().empty()) std::cerr << "Warning: " << output.lock_warning() << "\n";
  WarnIfFrozenFileCannotFit(*run.checked.plan, output);
  WorkerSpec spec = run.checked.MakeWorkerSpec();
  spec.worker.run = machine.assignment().agreement.run;
  spec.worker.fingerprints = run.fingerprints;
  spec.worker.profiles = options.profile;
  const std::optional<Checkpoint>& checkpoint = run.resumption.checkpoint();
  TrainingRun training(run.checked, run.folder, spec,
                       checkpoint ? std::optional(checkpoint->position().steps) : std::nullopt,
                       run.resumption.damaged());
  if (!machine.placement().is_cluster()) {
    if (const absl::Status begun = training.BeginFolder(); !begun.ok())
      return PrintSetupError(begun);
  }
  if (!machine.placement().is_quiet()) Announce(run, options, machine);
  run.resumption = {};  // Its mappings would keep pruned files on the disk.
  return training.Run(machine);
}

}  // namespace

ExitCode TrainCommand(Registry& registry, const JobOptions& job, const TrainFlags& options) {
  ExitOnStopSignals(static_cast<int>(ExitCode::kStopped));
  absl::StatusOr<PreparedRun> run = Prepare(registry, job, options);
  if (!run.ok()) return PrintSetupError(run.status());
  // A machine with a finished run still joins, to tell the others. It waits only briefly, since
  // they may have ended long ago.
  const bool is_finished = run->resumption.IsFinished(*run->checked.plan);
  const auto machine =
      Machine::Join(job.placement, run->join_request,
                    std::min(run->checked.file.join_timeout,
                             is_finished ? kFinishedRunJoinTimeout : absl::InfiniteDuration()));
  if (is_finished && absl::IsDeadlineExceeded(machine.status())) return SayItHasFinished(*run, {});
  if (absl::IsCancelled(machine.status()))
    return PrintError(
        ExitCode::kStopped,
        absl::CancelledError(absl::StrCat(machine.status().message(), " before training began")));
  if (!machine.ok()) return PrintSetupError(machine.status());
  const JobAgreement& agreement = (*machine)->assignment().agreement;
  const absl::StatusOr<StartingPoint> start =
      DecodeMessage<StartingPoint>(agreement.starting_point);
  if (!start.ok()) return PrintError(ExitCode::kFailed, start.status());
  if (start->is_finished) return SayItHasFinished(*run, agreement);
  if (const absl::Status status = FollowLeader(registry, **machine, *start, *run); !status.ok())
    return PrintSetupError(status);
  return Train(*run, options, **machine);
}

}  // namespace lockstep
