#include "launcher/preflight/preflight.h"

#include <filesystem>
#include <iostream>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/collective/drill.h"
#include "core/collective/ladder.h"
#include "core/data/open/saved_record.h"
#include "core/graph/autocast.h"
#include "core/state/stored_weights.h"
#include "launcher/cluster/mpi.h"
#include "launcher/job_file/data_section.h"
#include "launcher/job_file/devices.h"
#include "launcher/job_file/graph_model.h"
#include "launcher/job_file/memory.h"
#include "launcher/job_file/overlay.h"
#include "launcher/job_file/plugins.h"
#include "launcher/job_file/values.h"
#include "launcher/preflight/earlier_run.h"
#include "launcher/preflight/graph_choice.h"
#include "launcher/preflight/hub.h"
#include "launcher/preflight/limits.h"
#include "launcher/preflight/memory_fit.h"
#include "launcher/python/tokenizing.h"
#include "launcher/run/names.h"
#include "launcher/run/result.h"
#include "launcher/run/run_folder.h"
#include "launcher/run/verify.h"
#include "launcher/system/cores.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Kind = YamlNode::Kind;

bool NamesWeights(const JobOptions& options, const YamlNode& tree) {
  const YamlNode* given = tree.Find("model")->Find("weights");
  return !options.weights.empty() || (given != nullptr && given->is_from_setting);
}

absl::Status TakeResultOf(const fs::path& run, RunWeights run_weights, YamlNode& tree) {
  const std::string last = run / run_file::kModel;
  if (!Exists(last)) {
    if (run_weights == RunWeights::kIfPresent) return absl::OkStatus();
    const CheckpointDirectory directory(run / run_file::kCheckpoints);
    const std::vector<int64_t> steps = directory.Steps();
    return Invalid(
        last, " does not exist, as that run has not finished; go on with `lockstep train ",
        run.string(), " --resume`, or name other weights with --set model.weights=",
        steps.empty() ? "FILE"
                      : (directory.PathOf(std::ranges::max(steps)) / run_file::kModel).string());
  }
  // The run's weights hold what has become of the adapter that it started from.
  std::erase_if(tree.Find("model")->children, [](const YamlNode& entry) {
    return entry.key == "adapter" && !entry.is_from_setting;
  });
  tree.Find("model")
      ->Put(WriteValue(Optional("weights", ParamType::kPath), ResultOf(run).string()))
      .origin = run;
  return absl::OkStatus();
}

absl::Status ChooseWeights(const JobOptions& options, RunWeights run_weights, YamlNode& tree) {
  if (!options.weights.empty()) {
    tree.Find("model")
        ->Put(WriteValue(Optional("weights", ParamType::kPath), options.weights))
        .origin = "--weights";
  }
  if (!options.IsRunFolder() || run_weights == RunWeights::kIgnored) return absl::OkStatus();
  // The run's own data.refit was about the weights that it started from.
  if (YamlNode* data = tree.Find("data")) {
    std::erase_if(data->children, [](const YamlNode& entry) {
      return entry.key == "refit" && !entry.is_from_setting;
    });
  }
  return NamesWeights(options, tree) ? absl::OkStatus()
                                     : TakeResultOf(options.job, run_weights, tree);
}

// A run that is named for its graph brings its result, and with that its data record.
absl::Status TakeResultBesideGraph(YamlNode& tree) {
  const Section model = *Section::Of(*tree.Find("model"), "model");
  if (model.Get("graph") == nullptr || model.Get("weights") != nullptr) return absl::OkStatus();
  const fs::path folder = ExpandPath(model.Get("graph")->text).value_or("");
  return RunFolder::IsJobOfRun(folder / run_file::kJob)
             ? TakeResultOf(folder, RunWeights::kToTrainOn, tree)
             : absl::OkStatus();
}

// Gives `file` the weights that it has trained, if its default folder holds a run of it.
absl::Status TakeResultOfJob(const Registry& registry, const JobOptions& options, JobFile& file) {
  const fs::path run = options.DefaultOutput();
  LS_TRY(VerifyJobFile(run / run_file::kJob, /*uses_weights=*/false));
  if (!RunFolder::IsJobOfRun(run / run_file::kJob)) return absl::OkStatus();
  LS_TRY_ASSIGN(const std::optional<Change> change, FindOtherTask(registry, run, file));
  if (change) {
    const std::string reason = absl::StrCat(
        run.string(), " was trained by another job (this one changes ", change->Describe(), ")");
    if (!StoredWeights::AreNamedBy(file.job.model)) {
      return Invalid(reason, "; name that folder for its weights, or name others with --weights");
    }
    std::cerr << absl::StrCat("Note: ", reason, ", so its weights are not used\n");
    return absl::OkStatus();
  }
  YamlNode tree = file.resolved;
  LS_TRY(TakeResultOf(run, RunWeights::kRequired, tree));
  LS_TRY_ASSIGN(file, ReadJobFile(registry, std::move(tree)));
  return absl::OkStatus();
}

absl::StatusOr<YamlNode> LoadTree(Registry& registry, const JobOptions& options,
                                  RunWeights run_weights) {
  fs::path path = options.job;
  if (path.extension() == ".safetensors") {
    return Invalid(
        options.job,
        " holds weights but no job; name the run folder, or a job file and --set model.weights=",
        options.job);
  }
  if (options.IsRunFolder()) {
    path /= run_file::kJob;
    if (!Exists(path)) {
      return Invalid(options.job, " is a folder with no job.yaml; name a job file or a run folder");
    }
  }
  LS_TRY(VerifyJobFile(path, /*uses_weights=*/run_weights == RunWeights::kRequired ||
                                 (options.IsRunFolder() && run_weights != RunWeights::kIgnored)));
  LS_TRY_ASSIGN(YamlNode tree, LoadJobTree(path, options.settings));
  if (!options.device.empty()) {
    tree.Put({Kind::kScalar, "device", "--device", options.device});
  }
  if (const YamlNode* model = tree.Find("model"); model && model->is(Kind::kMap)) {
    LS_TRY(ChooseWeights(options, run_weights, tree));
    LS_TRY(TakeResultBesideGraph(tree));
    if (const YamlNode* adapter = model->Find("adapter"); adapter && adapter->is(Kind::kScalar))
      RestoreUnreadableAdapter(ExpandPath(adapter->text).value_or(adapter->text));
  }
  LS_TRY(LoadPlugins(tree, registry));
  LS_TRY(LoadDeviceOf(tree, registry));
  LS_TRY(CheckNcclIsLoaded(tree, registry));
  LS_TRY(LoadMpiFor(tree, options.placement, options.ranks.value_or(1), registry));
  return tree;
}

absl::Status CheckPrecision(const JobFile& file, const DeviceDef& device) {
  const Precision wanted = file.job.train.precision;
  if (wanted == Precision::kBf16 || std::ranges::count(device.precisions, wanted) > 0)
    return absl::OkStatus();
  return At(file.resolved.Find("train")->Find("precision")->origin,
            Invalid("device ", file.device, " has no ", PrecisionName(wanted),
                    "; set train.precision: ", PrecisionName(device.precisions.front())));
}

std::optional<std::string> NoteOnPrecision(const Registry& registry, const JobFile& file) {
  if (file.job.train.precision != Precision::kBf16) return std::nullopt;
  if (!HasBf16Kernels(registry, file.device))
    return absl::StrCat("device ", file.device, " has no bf16 kernels, so it computes in float32");
  const DeviceDef& device = **registry.Find<DeviceDef>(file.device);
  if (std::ranges::count(device.precisions, Precision::kBf16) > 0) return std::nullopt;
  return absl::StrCat(device.list ? "device " + file.device + " has no bf16 instructions"
                                  : "this processor has neither AMX nor AVX512-BF16",
                      ", so bf16 saves memory but gains no speed");
}

absl::Status CheckDrill(const Registry& registry, const std::string& text,
                        const CheckedSetup& setup) {
  LS_TRY_ASSIGN(const Drill drill, ParseDrill(text, setup.agreement.max_ranks));
  Strings paths = CommunicatorLadder(registry, setup.file.device);
  paths.emplace_back("all");
  if (drill.path.empty() || std::ranges::count(paths, drill.path) > 0) return absl::OkStatus();
  return Invalid("--drill ", text, ": unknown path '", drill.path, "'; ",
                 Suggest(drill.path, paths));
}

absl::Status CheckDrills(const Registry& registry, const CheckedSetup& setup) {
  for (const std::string& drill : setup.drills) LS_TRY(CheckDrill(registry, drill, setup));
  return absl::OkStatus();
}

// By default there is one rank for each device, or else for each core, within `usual`.
absl::StatusOr<CheckedSetup> PlaceRanks(const Registry& registry, JobFile file,
                                        const JobOptions& options, Range usual) {
  CheckedSetup setup = {
      .file = std::move(file), .placement = options.placement, .drills = options.drills};
  const std::optional<ScheduledTask>& task = options.placement.task;
  const DeviceDef& device = **registry.Find<DeviceDef>(setup.file.device);
  LS_TRY(CheckPrecision(setup.file, device));
  LS_TRY_ASSIGN(setup.inventory, ListDevices(registry, setup.file.device));
  for (const std::string& name : setup.file.communicators) {
    const CommunicatorDef& def = **registry.Find<CommunicatorDef>(name);
    setup.outlives_ranks &= def.outlives_peers;
    if (def.needs_own_process) setup.need_own_process.push_back(name);
    auto& facts = setup.inventory.facts;
    const auto names_it = [&](const auto& fact) { return fact.second == def.library; };
    if (!def.library.empty() && std::ranges::none_of(facts, names_it))
      facts.emplace_back(name, def.library);
  }
  const int cores =
      task ? CoresPerTask(CoreLimits::OfThisProcess(), task->local_count, task->may_be_bound())
           : AvailableCores();
  SetShareOfCores(cores);
  const int64_t places =
      device.list ? std::ssize(setup.inventory.devices) : std::min<int64_t>(cores, usual.end);
  setup.ranks =
      static_cast<int>(std::max(places, options.placement.is_cluster() ? 1 : usual.begin));
  setup.ranks = options.ranks.value_or(task ? task->ranks.value_or(setup.ranks) : setup.ranks);
  setup.agreement.ranks = setup.ranks + options.placement.min_nodes - 1;
  setup.agreement.max_ranks = options.placement.is_cluster() ? INT_MAX : setup.ranks;
  // Sums are split by thread, so a reproducible job's count must not follow the machine.
  setup.threads = setup.file.threads.value_or(
      setup.file.job.train.reproducible ? 1 : std::max(1, cores / setup.ranks));
  LS_TRY(CheckDrills(registry, setup));
  return setup;
}

absl::Status Plan(const Registry& registry, CheckedJob& checked, Mode mode, bool knows_ranks,
                  Scratch scratch) {
  const JobAgreement& agreement = checked.agreement;
  PlanOptions options = PlanOptionsOf(checked.file, agreement.ranks, mode);
  if (knows_ranks && mode == Mode::kTraining && checked.file.min_ranks > agreement.ranks) {
    return At(checked.file.resolved.Find("cluster")->Find("min_ranks")->origin,
              Invalid("min_ranks is ", checked.file.min_ranks, ", but the job would start with ",
                      Plural(agreement.ranks, "rank"), "; lower it, or raise -n"));
  }
  if (knows_ranks) options.max_ranks = agreement.max_ranks;
  const MemoryFitter fitter(registry, checked, options, scratch);
  PlannedJob& planned = checked;
  LS_TRY_ASSIGN(planned, knows_ranks ? fitter.Fit() : fitter.Plan(checked.file.job, checked.ranks));
  for (const std::string& text : checked.drills) {
    if (ParseDrill(text, agreement.max_ranks)->step <= checked.plan->total_steps()) continue;
    return Invalid("--drill ", text, " would never fire, as the job makes ",
                   Plural(checked.plan->total_steps(), "step"), "; lower its step");
  }
  if (knows_ranks) checked.fits = fitter.Judge(planned);
  checked.notes = checked.file.notes_on_graph;
  std::ranges::copy(checked.plan->model().notes, std::back_inserter(checked.notes));
  if (const auto note = NoteOnPrecision(registry, checked.file)) checked.notes.push_back(*note);
  if (!planned.note.empty()) checked.notes.push_back(planned.note);
  return absl::OkStatus();
}

Demand DemandOf(const CheckedJob& checked) {
  const JobPlan& plan = *checked.plan;
  const MemoryEstimate& memory = checked.memory;
  const int readers = ThreadsFor(*plan.data(plan.mode())->inputs) / checked.ranks;
  // On the CPU, a rank also maps the gradients and gathered weights of the machine's other ranks.
  const uint64_t shared = memory.gradients + (memory.shards > 0 ? memory.weights : 0);
  const uint64_t on_cpu = memory.OnDevice() + (checked.ranks - 1) * shared;
  return {checked.ranks, checked.threads + readers,
          memory.buffers + memory.snapshot + (checked.inventory.devices.empty() ? on_cpu : 0),
          memory.snapshot};
}

}  // namespace

bool JobOptions::IsRunFolder() const {
  std::error_code ignored;
  return fs::is_directory(job, ignored);
}

bool JobOptions::IsJobOfRun() const { return IsRunFolder() || RunFolder::IsJobOfRun(job); }

fs::path JobOptions::DefaultOutput() const {
  const fs::path path = job;
  // A run's own job.yaml stands for that run. The usual rule would send every one to runs/job.
  if (RunFolder::IsJobOfRun(path)) return path.has_parent_path() ? path.parent_path() : ".";
  return IsRunFolder() ? path : "runs" / path.stem();
}

WorkerSpec CheckedSetup::MakeWorkerSpec(TaskKind task) const {
  return {.ranks = ranks,
          .round = {.stall_timeout = file.stall_timeout},
          .worker = {.task = task,
                     .job_text = FormatYaml(file.resolved),
                     .first_local_rank = placement.FirstLocalRank(ranks),
                     .ranks = agreement.ranks,
                     .max_ranks = agreement.max_ranks,
                     .is_in_cluster = placement.is_cluster(),
                     .has_remote_peers = placement.has_remote_peers(),
                     .threads = threads,
                     .cores = std::max(threads, ShareOfCores() / ranks),
                     .device = file.device,
                     .communicators = file.communicators,
                     .drills = drills,
                     .start = file.job.start,
                     .groups_follow_ranks = file.job.train.groups_follow_ranks},
          .files = files,
          .binds_cores = file.binds_cores && inventory.devices.empty()};
}

WorkerSpec CheckedJob::MakeWorkerSpec() const {
  const bool trains = plan->mode() == Mode::kTraining;
  WorkerSpec spec = CheckedSetup::MakeWorkerSpec(trains ? TaskKind::kTrain : TaskKind::kEval);
  spec.round.is_sharded = plan->layout().is_sharded();
  // Under `auto`, another machine may have the job sharded.
  const bool may_shard = spec.round.is_sharded ||
                         (trains && placement.is_cluster() && !plan->job().train.shard.has_value());
  if (may_shard) {
    spec.worker.fewest_shards = FewestShardsThatFit(*plan, memory, room);
    spec.round.min_ranks_if_sharded = FewestRanksThatFit(*plan, memory, room, /*is_sharded=*/true);
  }
  if (outlives_ranks) {
    spec.round.min_ranks =
        trains ? std::max(file.min_ranks,
                          FewestRanksThatFit(*plan, memory, room, spec.round.is_sharded))
               : 1;
    spec.round.max_restarts = file.max_restarts;
  }
  if (agreement.max_ranks > 1 && file.job.checks.links) spec.to_try = need_own_process;
  spec.memory_advice = HowToNeedLessMemory(*plan, memory);
  spec.worker.recomputes = plan->job().train.recompute.value_or(false);
  spec.communicator_is_named = file.communicator_is_named;
  spec.worker.job_text = FormatJobFile(file, plan->micro_batch_size());
  return spec;
}

std::string CheckedSetup::DescribeRanks() const {
  const std::string machines =
      agreement.machines > 1
          ? absl::StrCat(" of ", Plural(agreement.machines, placement.task ? "task" : "machine"))
          : "";
  return absl::StrCat(Plural(agreement.ranks, "rank"), machines, " (", file.device, ", ",
                      Plural(threads, "thread"), " each, communicator ", file.communicators.front(),
                      ")");
}

absl::StatusOr<CheckedSetup> CheckSetup(Registry& registry, const JobOptions& options) {
  LS_TRY_ASSIGN(YamlNode tree, LoadTree(registry, options, RunWeights::kIgnored));
  LS_TRY_ASSIGN(JobFile file, ReadSetup(registry, std::move(tree)));
  LS_TRY_ASSIGN(CheckedSetup setup, PlaceRanks(registry, std::move(file), options, {2, 8}));
  LS_TRY(CheckLimits({setup.ranks, setup.threads}));
  return setup;
}

absl::StatusOr<JobFile> LoadJob(Registry& registry, const JobOptions& options,
                                RunWeights run_weights, const fs::path& continued) {
  LS_TRY_ASSIGN(YamlNode tree, LoadTree(registry, options, run_weights));
  const bool stands_for_run = run_weights == RunWeights::kRequired || options.IsJobOfRun();
  LS_TRY(PinHubNames(tree, stands_for_run ? options.DefaultOutput() : continued));
  LS_TRY_ASSIGN(JobFile file, ReadJobFile(registry, tree));
  if (run_weights == RunWeights::kRequired) {
    if (!options.IsRunFolder()) {
      if (!NamesWeights(options, tree)) LS_TRY(TakeResultOfJob(registry, options, file));
    } else if (file.job.data.record.empty()) {  // Such weights may be a copy of the run's.
      file.job.data.record = RecordIn(options.job).value_or("");
    }
  }
  // Whether training reads the weights depends on --resume, so `train` does the rest itself.
  if (run_weights == RunWeights::kIgnored || run_weights == RunWeights::kToTrainOn) return file;
  LS_TRY(FetchHubFiles(file));
  LS_TRY(VerifyInputsFromRun(file.job));
  LS_TRY(ChooseGraph(options, {.trains = run_weights != RunWeights::kRequired}, file));
  return file;
}

absl::StatusOr<CheckedJob> PlanJob(const Registry& registry, JobFile file,
                                   const JobOptions& options, Mode mode, Scratch scratch) {
  LS_TRY_ASSIGN(CheckedSetup setup,
                PlaceRanks(registry, std::move(file), options, {1, kMaxLocalRanks}));
  CheckedJob checked = {std::move(setup)};
  LS_TRY(ShareGraph(checked.file, checked.files));
  DataSpec& data = checked.file.job.data;
  LetDataUsePython(data);
  const bool trains = mode == Mode::kTraining;
  const auto recover = [&](DataRecord& record) {
    if (trains || (data.eval && data.eval->split)) RecoverHistory(data.record, record);
  };
  LS_TRY(OpenSavedRecord(data, trains, checked.files, recover).status());
  LS_TRY(Plan(registry, checked, mode, /*knows_ranks=*/!options.placement.is_cluster(), scratch));
  return checked;
}

absl::Status CheckPlannedJob(const CheckedJob& checked) {
  LS_TRY(checked.fits);
  LS_TRY(CheckLimits(DemandOf(checked)));
  return checked.plan->CheckValues();
}

absl::StatusOr<CheckedJob> CheckJob(const Registry& registry, JobFile file,
                                    const JobOptions& options, Mode mode) {
  LS_TRY_ASSIGN(CheckedJob checked,
                PlanJob(registry, std::move(file), options, mode, Scratch::kIfDecisive));
  LS_TRY(CheckPlannedJob(checked));
  return checked;
}

absl::Status AdoptAgreement(const Registry& registry, const JobAgreement& agreement,
                            CheckedSetup& setup) {
  setup.agreement = agreement;
  if (setup.placement.is_cluster()) LS_TRY(CheckOpenFiles(agreement.ranks));
  return CheckDrills(registry, setup);
}

absl::Status AdoptAgreement(const Registry& registry, const JobAgreement& agreement,
                            CheckedJob& checked) {
  LS_TRY(AdoptAgreement(registry, agreement, static_cast<CheckedSetup&>(checked)));
  if (!checked.placement.is_cluster()) return absl::OkStatus();
  LS_TRY(Plan(registry, checked, checked.plan->mode(), /*knows_ranks=*/true, Scratch::kIfDecisive));
  return checked.fits;
}

}  // namespace lockstep
