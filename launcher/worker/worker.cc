#include "launcher/worker/worker.h"

#include <unistd.h>

#include "core/base/text.h"
#include "core/collective/ladder.h"
#include "launcher/job_file/plugins.h"
#include "launcher/process.h"
#include "launcher/worker/log.h"
#include "launcher/worker/task.h"

namespace lockstep {
namespace {

// Longer than any of the coordinator's own timeouts, which can say who is missing.
constexpr absl::Duration kJoinTimeout = absl::Hours(1);

class Worker {
 public:
  Worker(Registry& registry, const WorkerOptions& options)
      : registry_(registry), options_(options) {}

  absl::Status Run() {
    LS_TRY(ReadJob());
    LS_TRY_ASSIGN(activity_, Activity::In(Fd(options_.activity_descriptor)));
    LS_TRY_ASSIGN(const DeviceDef* def, registry_.Find<DeviceDef>(file_.device));
    LS_TRY_ASSIGN(device_, def->open({options_.slot, options_.threads}));
    const Member self = {
        {HostName(), options_.slot}, getpid(), device_->info().Label(), options_.incarnation};
    Log("pid ", self.pid, " on ", self.id.host, ", device ", self.device, ", ",
        Plural(options_.threads, "thread"));
    coordinator_ = CoordinatorClient::Connect(options_.coordinator, self,
                                              [this] { return activity_.ToStatus(); });
    absl::Status outcome = CreateTask();
    if (outcome.ok()) {
      outcome = RunInGroups();
      task_->Finish();
    }
    outcome.Update(coordinator_->Leave(outcome));
    return outcome;
  }

 private:
  absl::Status ReadJob() {
    LS_TRY_ASSIGN(const auto text,
                  Mapping::Create(Fd(options_.job_descriptor), Mapping::Access::kRead));
    job_text_ = text->bytes();
    LS_TRY_ASSIGN(YamlNode tree, ParseYaml(job_text_, "job.yaml"));
    LS_TRY(LoadPlugins(tree, registry_));
    const bool has_model = options_.task == task::kTrain || options_.task == task::kEval;
    LS_TRY_ASSIGN(file_, (has_model ? ReadJobFile : ReadSetup)(registry_, std::move(tree)));
    file_.job.start = options_.start;
    return absl::OkStatus();
  }

  absl::Status CreateTask() {
    std::vector<Drill> drills;
    for (const std::string& text : options_.drills) {
      LS_TRY_ASSIGN(drills.emplace_back(), ParseDrill(text, options_.ranks));
    }
    saboteur_.emplace(drills, CommunicatorLadder(registry_, file_.device).front());
    const WorkerParts parts = {registry_, options_,      job_text_, file_,
                               *device_,  *coordinator_, activity_, *saboteur_};
    const std::string& name = options_.task;
    LS_TRY_ASSIGN(task_, name == task::kBench ? CreateBenchTask(parts)
                         : name == task::kDoctor
                             ? CreateDoctorTask(parts)
                             : CreateTrainingTask(parts, name == task::kTrain ? Mode::kTraining
                                                                              : Mode::kEvaluation));
    return absl::OkStatus();
  }

  absl::Status RunInGroups() {
    absl::Status trouble;
    while (true) {
      const absl::StatusOr<Group> group = coordinator_->Join(trouble, kJoinTimeout);
      if (absl::IsFailedPrecondition(group.status())) return absl::OkStatus();  // The job is over.
      LS_TRY(group.status());
      const Assignment& place = group->assignment;
      Log("rank ", place.rank, " of ", place.size, " in generation ", place.generation);
      const absl::StatusOr<WorkerTask::Next> next = task_->RunIn(*group);
      if (next.ok() && *next == WorkerTask::Next::kLeave) return absl::OkStatus();
      trouble = next.status();
      if (!trouble.ok() && !IsLossOfGroup(trouble)) return trouble;
      activity_.Enter(Activity::Phase::kRecovery);
      Log("leaving generation ", place.generation, ": ",
          trouble.ok() ? "a newcomer waits" : trouble.message());
    }
  }

  Registry& registry_;
  const WorkerOptions& options_;
  std::string job_text_;
  JobFile file_;
  Activity activity_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<CoordinatorClient> coordinator_;
  std::optional<Saboteur> saboteur_;
  std::unique_ptr<WorkerTask> task_;
};

}  // namespace

absl::Status RunWorker(Registry& registry, const WorkerOptions& options) {
  absl::Status outcome = Worker(registry, options).Run();
  Log(outcome.ok() ? "done" : "stopped: ", outcome.message());
  return outcome;
}

}  // namespace lockstep
