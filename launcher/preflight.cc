#include "launcher/preflight.h"

#include <filesystem>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/collective/ladder.h"
#include "launcher/devices.h"
#include "launcher/drill.h"
#include "launcher/job_file/overlay.h"
#include "launcher/job_file/plugins.h"
#include "launcher/job_file/values.h"
#include "launcher/memory.h"
#include "launcher/run/names.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Kind = YamlNode::Kind;

absl::Status ChooseWeights(const JobOptions& options, RunWeights run_weights, YamlNode& model) {
  if (!options.weights.empty()) {
    model.Put(WriteValue(Optional("weights", ParamType::kPath), options.weights)).origin =
        "--weights";
    return absl::OkStatus();
  }
  const YamlNode* given = model.Find("weights");
  if (!options.IsRunFolder() || run_weights == RunWeights::kIgnored ||
      (given != nullptr && given->origin.starts_with("--set"))) {
    return absl::OkStatus();
  }
  const std::string path = fs::path(options.job) / run_file::kModel;
  if (std::error_code ignored; fs::exists(path, ignored)) {
    model.Put(WriteValue(Optional("weights", ParamType::kPath), path)).origin = options.job;
  } else if (run_weights == RunWeights::kRequired) {
    return Invalid(path,
                   " does not exist, as that run has not finished; name other weights, such as ",
                   "a checkpoint's model.safetensors, with --set model.weights=FILE");
  }
  return absl::OkStatus();
}

absl::StatusOr<YamlNode> LoadTree(Registry& registry, const JobOptions& options,
                                  RunWeights run_weights) {
  fs::path path = options.job;
  if (options.IsRunFolder()) {
    path /= run_file::kJob;
    if (std::error_code ignored; !fs::exists(path, ignored)) {
      return Invalid(options.job, " is a folder with no job.yaml; name a job file or a run folder");
    }
  }
  LS_TRY_ASSIGN(YamlNode tree, LoadJobTree(path, options.settings));
  if (!options.device.empty()) {
    tree.Put({Kind::kScalar, "device", "--device", options.device});
  }
  if (YamlNode* model = tree.Find("model"); model && model->is(Kind::kMap)) {
    LS_TRY(ChooseWeights(options, run_weights, *model));
  }
  LS_TRY(LoadPlugins(tree, registry));
  LS_TRY(LoadDeviceOf(tree, registry));
  LS_TRY(CheckNcclIsLoaded(tree, registry));
  return tree;
}

absl::Status CheckPrecision(const JobFile& file, const DeviceDef& device) {
  const Precision wanted = file.job.train.precision;
  if (std::ranges::count(device.precisions, wanted) > 0) return absl::OkStatus();
  return At(file.resolved.Find("train")->Find("precision")->origin,
            Invalid("device ", file.device, " has no ", PrecisionName(wanted),
                    "; set train.precision: ", PrecisionName(device.precisions.front())));
}

absl::Status CheckDrill(const Registry& registry, const std::string& text,
                        const CheckedSetup& setup) {
  LS_TRY_ASSIGN(const Drill drill, ParseDrill(text, setup.ranks));
  Strings paths = CommunicatorLadder(registry, setup.file.device);
  paths.emplace_back("all");
  if (drill.path.empty() || std::ranges::count(paths, drill.path) > 0) return absl::OkStatus();
  return Invalid("--drill ", text, ": unknown path '", drill.path, "'; ",
                 Suggest(drill.path, paths));
}

// By default there is one rank for each device, or else for each core, within `usual`.
absl::StatusOr<CheckedSetup> PlaceRanks(const Registry& registry, JobFile file,
                                        const JobOptions& options, Range usual) {
  CheckedSetup setup = {.file = std::move(file), .drills = options.drills};
  const DeviceDef& device = **registry.Find<DeviceDef>(setup.file.device);
  LS_TRY(CheckPrecision(setup.file, device));
  LS_TRY_ASSIGN(setup.inventory, ListDevices(registry, setup.file.device));
  for (const std::string& name : setup.file.communicators) {
    const CommunicatorDef& def = **registry.Find<CommunicatorDef>(name);
    if (def.needs_own_process) setup.need_own_process.push_back(name);
    auto& facts = setup.inventory.facts;
    const auto names_it = [&](const auto& fact) { return fact.second == def.library; };
    if (!def.library.empty() && std::ranges::none_of(facts, names_it))
      facts.emplace_back(name, def.library);
  }
  const int cores = AvailableCores();
  const int64_t places =
      device.list ? std::ssize(setup.inventory.devices) : std::min<int64_t>(cores, usual.end);
  setup.ranks = options.ranks.value_or(std::max(places, usual.begin));
  // Sums are split by thread, so a reproducible job's count must not follow the machine.
  setup.threads = setup.file.threads.value_or(
      setup.file.job.train.reproducible ? 1 : std::max(1, cores / setup.ranks));
  for (const std::string& drill : setup.drills) LS_TRY(CheckDrill(registry, drill, setup));
  return setup;
}

}  // namespace

bool JobOptions::IsRunFolder() const {
  std::error_code ignored;
  return fs::is_directory(job, ignored);
}

Launch CheckedSetup::MakeLaunch(const std::string& task) const {
  return {.membership = {.ranks = ranks,
                         .min_ranks = ranks,
                         .heartbeat_timeout = file.heartbeat_timeout,
                         .stall_timeout = file.stall_timeout},
          .worker = {.task = task,
                     .ranks = ranks,
                     .threads = threads,
                     .device = file.device,
                     .communicators = file.communicators,
                     .drills = drills,
                     .start = file.job.start},
          .job_text = FormatYaml(file.resolved),
          .files = files};
}

Launch CheckedJob::MakeLaunch() const {
  const bool trains = plan->mode() == Mode::kTraining;
  Launch launch = CheckedSetup::MakeLaunch(trains ? task::kTrain : task::kEval);
  launch.membership.min_ranks = trains ? file.min_ranks : 1;
  launch.membership.max_restarts = file.max_restarts;
  if (ranks > 1 && file.job.checks.links) launch.to_try = need_own_process;
  launch.communicator_is_named = file.communicator_is_named;
  launch.job_text = FormatJobFile(file, plan->micro_batch_size());
  return launch;
}

std::string CheckedSetup::DescribeRanks() const {
  return absl::StrCat(Plural(ranks, "rank"), " (", file.device, ", ", Plural(threads, "thread"),
                      " each, communicator ", file.communicators.front(), ")");
}

absl::StatusOr<CheckedSetup> CheckSetup(Registry& registry, const JobOptions& options) {
  LS_TRY_ASSIGN(YamlNode tree, LoadTree(registry, options, RunWeights::kIgnored));
  LS_TRY_ASSIGN(JobFile file, ReadSetup(registry, std::move(tree)));
  return PlaceRanks(registry, std::move(file), options, {2, 8});
}

absl::StatusOr<JobFile> LoadJob(Registry& registry, const JobOptions& options,
                                RunWeights run_weights) {
  LS_TRY_ASSIGN(YamlNode tree, LoadTree(registry, options, run_weights));
  return ReadJobFile(registry, std::move(tree));
}

absl::StatusOr<CheckedJob> CheckJob(const Registry& registry, JobFile file,
                                    const JobOptions& options, Mode mode) {
  LS_TRY_ASSIGN(CheckedSetup setup,
                PlaceRanks(registry, std::move(file), options, {1, kMaxLocalRanks}));
  CheckedJob checked = {std::move(setup)};
  if (mode == Mode::kTraining && checked.file.min_ranks > checked.ranks) {
    return At(checked.file.resolved.Find("cluster")->Find("min_ranks")->origin,
              Invalid("min_ranks is ", checked.file.min_ranks, ", but the job would start with ",
                      Plural(checked.ranks, "rank"), "; lower it, or raise -n"));
  }
  LS_TRY_ASSIGN(checked.plan,
                JobPlan::Create(registry, checked.file.job,
                                PlanOptionsOf(checked.file, checked.ranks, mode), checked.files));
  for (const std::string& text : checked.drills) {
    if (ParseDrill(text, checked.ranks)->step <= checked.plan->total_steps()) continue;
    return Invalid("--drill ", text, " would never fire, as the job makes ",
                   Plural(checked.plan->total_steps(), "step"), "; lower its step");
  }
  LS_TRY(CheckMemory(*checked.plan, checked.inventory));
  LS_TRY(checked.plan->CheckValues());
  return checked;
}

}  // namespace lockstep
