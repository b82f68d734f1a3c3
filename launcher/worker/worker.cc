#include "launcher/worker/worker.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "core/base/text.h"
#include "core/collective/ladder.h"
#include "launcher/cluster/mpi.h"
#include "launcher/job_file/devices.h"
#include "launcher/job_file/plugins.h"
#include "launcher/system/log.h"
#include "launcher/system/process.h"
#include "launcher/worker/task.h"

namespace lockstep {
namespace {

// Longer than any of the coordinator's own timeouts, which can say who is missing.
constexpr absl::Duration kJoinTimeout = absl::Hours(1);

TaskOrError CreateTaskFrom(const WorkerParts& parts) {
  const std::string& name = parts.options.task;
  if (name == task::kBench) return CreateBenchTask(parts);
  if (name == task::kDoctor) return CreateDoctorTask(parts);
  if (name == task::kTrial) return CreateTrialTask(parts);
  return CreateTrainingTask(parts, name == task::kTrain ? Mode::kTraining : Mode::kEvaluation);
}

class Worker {
 public:
  Worker(Registry& registry, const WorkerOptions& options)
      : registry_(registry), options_(options), launcher_(Fd(options.channel_descriptor)) {}

  absl::Status Run() {
    // Or a program that a library starts would keep it open.
    fcntl(options_.channel_descriptor, F_SETFD, FD_CLOEXEC);
    LS_TRY_ASSIGN(const auto access,
                  Mapping::Create(Fd(options_.access_descriptor), Mapping::Access::kRead));
    LS_TRY(ReadJob());
    LS_TRY(AdoptCommunicators());
    LS_TRY_ASSIGN(activity_, Activity::In(Fd(options_.activity_descriptor)));
    LS_TRY_ASSIGN(const DeviceDef* def, registry_.Find<DeviceDef>(file_.device));
    const TrainSpec& train = file_.job.train;
    auto opened = def->open({options_.first_local_rank + options_.slot, options_.threads,
                             train.precision, train.reproducible});
    ExitIfDeviceIsLost(opened.status());
    LS_TRY_ASSIGN(device_, std::move(opened));
    const Member self = {{HostName(), options_.slot, options_.node},
                         getpid(),
                         device_->info().Label(),
                         options_.incarnation,
                         options_.round};
    Log("pid ", self.pid, " on ", self.id.host, ", device ", self.device,
        device_->info().uuid.empty() ? "" : " ", device_->info().uuid, ", ",
        Plural(options_.threads, "thread"));
    coordinator_ =
        CoordinatorClient::Connect(options_.coordinator, self,
                                   {UnpackAccess(access->bytes()), options_.has_remote_peers,
                                    [this] { return activity_.ToStatus(); }});
    absl::Status outcome = CreateTask();
    ExitIfDeviceIsLost(outcome);
    if (outcome.ok()) {
      outcome = RunInGroups();
      task_->Finish();
    }
    outcome.Update(outcome.ok() ? launcher_.SayGoodbye(exit_reason_) : launcher_.Flush());
    coordinator_->Leave(outcome, exit_reason_).IgnoreError();  // The launcher tells it too.
    return outcome;
  }

 private:
  absl::Status ReadJob() {
    LS_TRY_ASSIGN(const auto text,
                  Mapping::Create(Fd(options_.job_descriptor), Mapping::Access::kRead));
    job_text_ = text->bytes();
    LS_TRY_ASSIGN(YamlNode tree, ParseYaml(job_text_, "job.yaml"));
    LS_TRY(LoadPlugins(tree, registry_));
    LS_TRY(LoadChosenDevice(options_.device, registry_));
    if (std::ranges::count(options_.communicators, kMpi) > 0 &&
        !registry_.Find<CommunicatorDef>(kMpi).ok())
      LS_TRY(LoadMpi(registry_));
    tree.Put({YamlNode::Kind::kScalar, "device", "--device", options_.device});
    const bool has_model = tree.Find("model") != nullptr;
    LS_TRY_ASSIGN(file_, (has_model ? ReadJobFile : ReadSetup)(registry_, std::move(tree)));
    file_.job.start = options_.start;
    return absl::OkStatus();
  }

  // Before there are threads, since it changes the environment.
  absl::Status AdoptCommunicators() {
    file_.communicators.clear();
    bool is_taken = false;
    for (const std::string& name : options_.communicators) {
      LS_TRY_ASSIGN(const CommunicatorDef* def, registry_.Find<CommunicatorDef>(name));
      if (def->needs_own_process && std::exchange(is_taken, true)) continue;
      file_.communicators.push_back(name);
      for (const auto& [key, value] : def->environment)
        setenv(key.c_str(), value.c_str(), /*replace=*/1);
    }
    return absl::OkStatus();
  }

  absl::Status CreateTask() {
    std::vector<Drill> drills;
    for (const std::string& text : options_.drills) {
      LS_TRY_ASSIGN(drills.emplace_back(), ParseDrill(text, options_.max_ranks));
    }
    fault_injector_.emplace(drills, CommunicatorLadder(registry_, file_.device).front());
    const WorkerParts parts = {registry_,     options_,  job_text_, file_,           *device_,
                               *coordinator_, launcher_, activity_, *fault_injector_};
    LS_TRY_ASSIGN(task_, CreateTaskFrom(parts));
    return absl::OkStatus();
  }

  // Exits at once, since tearing down needs the device. The job goes on as after any loss of a
  // rank, as it also should if a replacement finds the device closed or full.
  void ExitIfDeviceIsLost(const absl::Status& trouble) {
    if (trouble.ok()) return;
    const bool is_unfit = device_ == nullptr || IsOutOfDeviceMemory(trouble);
    if (is_unfit ? options_.incarnation == 0 : !device_->IsLost()) return;
    Log("stopped: ", trouble.message());
    _exit(kDeviceLostStatus);
  }

  absl::Status RunInGroups() {
    absl::Status trouble;
    while (true) {
      const absl::StatusOr<Group> group = coordinator_->Join(trouble, kJoinTimeout);
      if (absl::IsFailedPrecondition(group.status())) return absl::OkStatus();  // The job is over.
      LS_TRY(group.status());
      const Assignment& place = group->assignment;
      Log("rank ", place.rank, " of ", place.size, " in generation ", place.generation);
      const absl::StatusOr<Range> writers = launcher_.Enter(place.generation);
      const absl::StatusOr<WorkerTask::Next> next =
          writers.ok() ? task_->RunIn(*group, *writers) : writers.status();
      if (next.ok() && *next != WorkerTask::Next::kRegroup) {
        exit_reason_ = static_cast<ExitReason>(*next);
        return absl::OkStatus();
      }
      LS_TRY(launcher_.Flush());
      trouble = next.status();
      ExitIfDeviceIsLost(trouble);
      if (!trouble.ok() && !IsLossOfGroup(trouble)) return trouble;
      activity_.Enter(Activity::Phase::kRecovery);
      Log("leaving generation ", place.generation, ": ",
          trouble.ok() ? "the group changes" : trouble.message());
    }
  }

  Registry& registry_;
  const WorkerOptions& options_;
  LauncherChannel launcher_;
  ExitReason exit_reason_ = ExitReason::kStopped;
  std::string job_text_;
  JobFile file_;
  Activity activity_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<CoordinatorClient> coordinator_;
  std::optional<FaultInjector> fault_injector_;
  std::unique_ptr<WorkerTask> task_;
};

}  // namespace

absl::Status RunWorker(Registry& registry, const WorkerOptions& options) {
  absl::Status outcome = Worker(registry, options).Run();
  Log(outcome.ok() ? "done" : "stopped: ", outcome.message());
  return outcome;
}

}  // namespace lockstep
