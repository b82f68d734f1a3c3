#include "launcher/worker.h"

#include <unistd.h>

#include <chrono>
#include <iostream>

#include "absl/time/clock.h"
#include "core/base/text.h"
#include "core/cluster/coordinator_client.h"
#include "launcher/events.h"
#include "launcher/job_file/job_file.h"
#include "launcher/process.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

template <typename... Parts>
void Log(const Parts&... parts) {
  std::cerr << absl::StrCat(absl::FormatTime("%FT%H:%M:%E3SZ ", absl::Now(), absl::UTCTimeZone()),
                            parts..., "\n");
}

absl::Status Evaluate(Trainer& trainer, CoordinatorClient& group) {
  LS_TRY_ASSIGN(const EvalReport report, trainer.Evaluate());
  group.AddRecord(EvalEvent(report));
  Log("evaluated after step ", report.step, ": ", FormatEval(report));
  return absl::OkStatus();
}

absl::Status Train(const JobPlan& plan, Trainer& trainer, CoordinatorClient& group) {
  Clock::time_point previous_end = Clock::now();
  for (int64_t step = 1; step <= plan.total_steps(); ++step) {
    group.SetStep(step);
    LS_TRY_ASSIGN(const StepReport report, trainer.Step());
    const Clock::time_point end = Clock::now();
    group.AddRecord(StepEvent(report, absl::FromChrono(end - std::exchange(previous_end, end))));
    if (!plan.EvaluatesAfter(step)) continue;
    LS_TRY(Evaluate(trainer, group));
    previous_end = Clock::now();
  }
  return absl::OkStatus();
}

absl::Status SaveModel(const JobPlan& plan, Trainer& trainer, int rank, const std::string& path) {
  LS_TRY_ASSIGN(const HostWeights weights, trainer.ReadWeights());
  if (rank != 0) return absl::OkStatus();
  LS_TRY_ASSIGN(const std::string file, SerializeWeights(plan.model(), plan.layout(), weights));
  return WriteFileDurably(path, file);
}

absl::Status RunRank(const Registry& registry, const WorkerOptions& options, const JobFile& file,
                     Device& device, CoordinatorClient& group) {
  InputFiles files;
  for (const auto& [descriptor, path] : options.files) files.Adopt(path, Fd(descriptor));
  const Mode mode = options.model_path.empty() ? Mode::kEvaluation : Mode::kTraining;
  LS_TRY_ASSIGN(const auto plan, JobPlan::Create(registry, file.job, {group.size(), mode}, files));
  LS_TRY_ASSIGN(const auto* def, registry.Find<CommunicatorDef>(file.communicator));
  LS_TRY_ASSIGN(const auto communicator, def->connect(group, device));
  LS_TRY_ASSIGN(const auto trainer, Trainer::Create(*plan, {device, *communicator, group}));
  Log("ready: communicator ", file.communicator, ", micro-batches of up to ",
      plan->micro_batch_size());
  if (mode == Mode::kEvaluation) return Evaluate(*trainer, group);
  LS_TRY(Train(*plan, *trainer, group));
  return SaveModel(*plan, *trainer, group.rank(), options.model_path);
}

absl::Status JoinAndRun(const Registry& registry, const WorkerOptions& options) {
  LS_TRY_ASSIGN(const auto text,
                Mapping::Create(Fd(options.job_descriptor), Mapping::Access::kRead));
  LS_TRY_ASSIGN(YamlNode tree, ParseYaml(std::string(text->bytes()), "job.yaml"));
  LS_TRY_ASSIGN(const JobFile file, ReadJobFile(registry, std::move(tree)));
  LS_TRY_ASSIGN(const DeviceDef* def, registry.Find<DeviceDef>(file.device));
  LS_TRY_ASSIGN(const auto device, def->open({options.slot, options.threads}));

  const Member self = {{HostName(), options.slot}, getpid(), device->info().name};
  LS_TRY_ASSIGN(const auto group,
                CoordinatorClient::Join(options.coordinator, self, kSetupTimeout));
  Log("rank ", group->rank(), " of ", group->size(), ": pid ", self.pid, " on ", self.id.host,
      ", device ", self.device, ", ", Plural(options.threads, "thread"));
  absl::Status outcome = RunRank(registry, options, file, *device, *group);
  outcome.Update(group->Leave(outcome));
  return outcome;
}

}  // namespace

std::vector<std::string> WorkerArguments(const WorkerOptions& options) {
  std::vector<std::string> arguments = {"worker", absl::StrCat("--slot=", options.slot),
                                        absl::StrCat("--coordinator=", options.coordinator),
                                        absl::StrCat("--threads=", options.threads),
                                        absl::StrCat("--job=", options.job_descriptor)};
  if (!options.model_path.empty()) arguments.push_back("--model=" + options.model_path);
  for (const auto& [descriptor, path] : options.files) {
    arguments.insert(arguments.end(), {"--file", absl::StrCat(descriptor), path});
  }
  return arguments;
}

absl::Status RunWorker(const Registry& registry, const WorkerOptions& options) {
  absl::Status outcome = JoinAndRun(registry, options);
  Log(outcome.ok() ? "done" : "stopped: ", outcome.message());
  return outcome;
}

}  // namespace lockstep
