#include "launcher/preflight.h"

#include <filesystem>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "launcher/job_file/overlay.h"
#include "launcher/job_file/values.h"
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

absl::StatusOr<YamlNode> LoadTree(const JobOptions& options, RunWeights run_weights) {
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
  return tree;
}

absl::Status CheckMemory(const JobPlan& plan) {
  const MemoryEstimate memory = plan.EstimateMemory();
  const uint64_t available = AvailableMemory();
  if (memory.total() <= available / plan.ranks()) return absl::OkStatus();
  std::string_view advice = "use a smaller model";
  if (memory.total() <= available) advice = "use fewer ranks";
  if (2 * memory.activations > memory.total()) advice = "lower train.micro_batch_size";
  return At(plan.job().train.origin,
            Invalid("the job needs ", FormatBytes(memory.total()), " per rank on ",
                    Plural(plan.ranks(), "rank"), " but the machine has ", FormatBytes(available),
                    "; ", advice));
}

}  // namespace

bool JobOptions::IsRunFolder() const {
  std::error_code ignored;
  return fs::is_directory(job, ignored);
}

Launch CheckedJob::MakeLaunch() const {
  return {.membership = {.ranks = plan->ranks(),
                         .min_ranks = plan->mode() == Mode::kTraining ? file.min_ranks : 1,
                         .max_restarts = file.max_restarts,
                         .heartbeat_timeout = file.heartbeat_timeout},
          .worker = {.ranks = plan->ranks(), .threads = threads, .start = file.job.start},
          .job_text = FormatJobFile(file, plan->micro_batch_size()),
          .files = files};
}

std::string CheckedJob::DescribeRanks() const {
  return absl::StrCat(Plural(plan->ranks(), "rank"), " (", file.device, ", ",
                      Plural(threads, "thread"), " each, communicator ", file.communicator, ")");
}

absl::StatusOr<JobFile> LoadJob(const Registry& registry, const JobOptions& options,
                                RunWeights run_weights) {
  LS_TRY_ASSIGN(YamlNode tree, LoadTree(options, run_weights));
  return ReadJobFile(registry, std::move(tree));
}

absl::StatusOr<CheckedJob> CheckJob(const Registry& registry, JobFile file,
                                    std::optional<int> ranks, Mode mode) {
  const int cores = AvailableCores();
  const int count = ranks.value_or(cores);
  if (mode == Mode::kTraining && file.min_ranks > count) {
    return At(file.resolved.Find("cluster")->Find("min_ranks")->origin,
              Invalid("min_ranks is ", file.min_ranks, ", but the job would start with ",
                      Plural(count, "rank"), "; lower it, or raise -n"));
  }
  // Sums are split by thread, so a reproducible job's count must not follow the machine.
  const int threads =
      file.threads.value_or(file.job.train.reproducible ? 1 : std::max(1, cores / count));
  CheckedJob checked = {.file = std::move(file), .threads = threads};
  LS_TRY_ASSIGN(checked.plan,
                JobPlan::Create(registry, checked.file.job,
                                PlanOptionsOf(checked.file, count, mode), checked.files));
  LS_TRY(CheckMemory(*checked.plan));
  LS_TRY(checked.plan->CheckValues());
  return checked;
}

}  // namespace lockstep
