#include "launcher/worker/worker.h"

#include <unistd.h>

#include "core/base/text.h"
#include "launcher/job_file/job_file.h"
#include "launcher/process.h"
#include "launcher/worker/log.h"
#include "launcher/worker/rank_loop.h"

namespace lockstep {
namespace {

// Longer than any of the coordinator's own timeouts, which can say who is missing.
constexpr absl::Duration kJoinTimeout = absl::Hours(1);

class Worker {
 public:
  Worker(const Registry& registry, const WorkerOptions& options)
      : registry_(registry), options_(options) {}

  absl::Status Run() {
    LS_TRY(OpenDevice());
    const Member self = {
        {HostName(), options_.slot}, getpid(), device_->info().name, options_.incarnation};
    Log("pid ", self.pid, " on ", self.id.host, ", device ", self.device, ", ",
        Plural(options_.threads, "thread"), ", communicator ", file_.communicator);
    coordinator_ = CoordinatorClient::Connect(options_.coordinator, self);
    absl::Status outcome = Prepare();
    if (outcome.ok()) outcome = RunInGroups();
    if (loop_) loop_->FinishSaving();
    outcome.Update(coordinator_->Leave(outcome));
    return outcome;
  }

 private:
  absl::Status OpenDevice() {
    LS_TRY_ASSIGN(const auto text,
                  Mapping::Create(Fd(options_.job_descriptor), Mapping::Access::kRead));
    job_text_ = text->bytes();
    LS_TRY_ASSIGN(YamlNode tree, ParseYaml(job_text_, "job.yaml"));
    LS_TRY_ASSIGN(file_, ReadJobFile(registry_, std::move(tree)));
    LS_TRY_ASSIGN(const DeviceDef* def, registry_.Find<DeviceDef>(file_.device));
    LS_TRY_ASSIGN(device_, def->open({options_.slot, options_.threads}));
    return absl::OkStatus();
  }

  absl::Status Prepare() {
    LS_TRY_ASSIGN(activity_, Activity::In(Fd(options_.activity_descriptor)));
    for (const auto& [descriptor, path] : options_.files) inputs_.Adopt(path, Fd(descriptor));
    const Mode mode = options_.folder.empty() ? Mode::kEvaluation : Mode::kTraining;
    file_.job.start = options_.start;
    LS_TRY_ASSIGN(plan_, JobPlan::Create(registry_, file_.job,
                                         PlanOptionsOf(file_, options_.ranks, mode), inputs_));
    if (mode == Mode::kTraining) {
      state_files_.emplace(
          *plan_, options_.folder,
          Provenance{options_.run, job_text_, options_.fingerprints, DescribePlatform(*device_)},
          *coordinator_);
    }
    LS_TRY_ASSIGN(const auto* communicator, registry_.Find<CommunicatorDef>(file_.communicator));
    LS_TRY_ASSIGN(loop_, RankLoop::Create({*plan_, *device_, *communicator, *coordinator_,
                                           activity_, state_files_ ? &*state_files_ : nullptr}));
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
      const absl::StatusOr<RankLoop::Next> next = loop_->RunIn(*group);
      if (next.ok() && *next == RankLoop::Next::kLeave) return absl::OkStatus();
      trouble = next.status();
      if (!trouble.ok() && !IsLossOfGroup(trouble)) return trouble;
      activity_.Enter(Activity::Phase::kRecovery);
      Log("leaving generation ", place.generation, ": ",
          trouble.ok() ? "a newcomer waits" : trouble.message());
    }
  }

  const Registry& registry_;
  const WorkerOptions& options_;
  std::string job_text_;
  JobFile file_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<CoordinatorClient> coordinator_;
  Activity activity_;
  InputFiles inputs_;
  std::unique_ptr<JobPlan> plan_;
  std::optional<StateFiles> state_files_;
  std::unique_ptr<RankLoop> loop_;
};

}  // namespace

absl::Status RunWorker(const Registry& registry, const WorkerOptions& options) {
  absl::Status outcome = Worker(registry, options).Run();
  Log(outcome.ok() ? "done" : "stopped: ", outcome.message());
  return outcome;
}

}  // namespace lockstep
