#include "launcher/worker/worker.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <thread>

#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/synchronization/notification.h"
#include "core/base/fault.h"
#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/cluster/membership.h"
#include "core/collective/ladder.h"
#include "launcher/cluster/mpi.h"
#include "launcher/job_file/devices.h"
#include "launcher/job_file/plugins.h"
#include "launcher/protocol/encoding.h"
#include "launcher/system/log.h"
#include "launcher/system/process.h"
#include "launcher/worker/task.h"

namespace lockstep {
namespace {

// Longer than any of the coordinator's own timeouts, which can say who is missing.
constexpr absl::Duration kJoinTimeout = absl::Hours(1);
constexpr absl::Duration kGiveUpPollPeriod = absl::Milliseconds(100);

TaskOrError CreateTaskFrom(const WorkerParts& parts) {
  const TaskKind task = parts.config.task;
  if (task == TaskKind::kBench) return CreateBenchTask(parts);
  if (task == TaskKind::kDoctor) return CreateDoctorTask(parts);
  if (task == TaskKind::kTrial) return CreateTrialTask(parts);
  return task == TaskKind::kTrain ? CreateTrainingTask(parts) : CreateEvalTask(parts);
}

ExitReason ExitReasonFor(WorkerTask::Next next) {
  if (next == WorkerTask::Next::kFinish) return ExitReason::kFinished;
  return next == WorkerTask::Next::kDepart ? ExitReason::kDeparted : ExitReason::kStopped;
}

// Tells the launcher when a CHECK fails or an exception goes uncaught. Plugins share this process's
// Abseil and C++ libraries, so it also hears of theirs.
class CrashReporter : public absl::LogSink {
 public:
  // `launcher` must last until the process ends.
  static void Install(LauncherChannel& launcher) {
    static CrashReporter& reporter = *new CrashReporter(launcher);
    absl::AddLogSink(&reporter);
    static const std::terminate_handler kPrevious = std::get_terminate();
    std::set_terminate([] {
      if (std::current_exception())
        reporter.launcher_.SendFatalReason(FatalReason::kUncaughtException);
      kPrevious();  // It logs the exception's message, and aborts.
    });
  }

  void Send(const absl::LogEntry& entry) override {
    if (entry.log_severity() == absl::LogSeverity::kFatal)
      launcher_.SendFatalReason(FatalReason::kFailedCheck);
  }

 private:
  explicit CrashReporter(LauncherChannel& launcher) : launcher_(launcher) {}

  LauncherChannel& launcher_;
};

class Worker {
 public:
  Worker(Registry& registry, const WorkerConfig& config, LauncherChannel& launcher)
      : registry_(registry), config_(config), launcher_(launcher) {}

  ~Worker() {
    is_done_.Notify();
    if (watcher_.joinable()) watcher_.join();
  }

  absl::Status Run() {
    SetShareOfCores(config_.cores);
    LS_TRY(ReadJob());
    LS_TRY(AdoptCommunicators());
    LS_TRY_ASSIGN(activity_, Activity::In(Fd(config_.activity_descriptor)));
    LS_TRY_ASSIGN(const DeviceDef* def, registry_.Find<DeviceDef>(file_.device));
    const TrainSpec& train = file_.job.train;
    auto opened = def->open({config_.first_local_rank + config_.local_rank, config_.threads,
                             train.precision, train.reproducible});
    ExitIfDeviceIsLost(opened.status());
    LS_TRY_ASSIGN(device_, std::move(opened));
    const Member self = {{HostName(), config_.local_rank, config_.node},
                         getpid(),
                         device_->info().Label(),
                         config_.incarnation,
                         config_.round};
    Log("pid ", self.pid, " on ", self.id.host, ", device ", self.device,
        device_->info().uuid.empty() ? "" : " ", device_->info().uuid, ", ",
        Plural(config_.threads, "thread"), ", a share of ", Plural(ShareOfCores(), "core"));
    coordinator_ = CoordinatorClient::Connect(
        config_.coordinator, self,
        {config_.access, config_.has_remote_peers, [this] { return activity_.ToStatus(); },
         file_.heartbeat_timeout});
    absl::Status outcome = CreateTask();
    ExitIfDeviceIsLost(outcome);
    if (outcome.ok()) {
      watcher_ = std::thread([this] { AwaitOrderToGiveUp(); });
      outcome = RunInGroups();
      task_->Finish();
    }
    outcome.Update(outcome.ok() ? launcher_.SendExitReason(exit_reason_) : launcher_.Flush());
    coordinator_->Leave(outcome, exit_reason_).IgnoreError();  // The launcher tells it too.
    if (offers_state_) {
      if (const absl::Status saved = task_->SaveAlone(); !saved.ok())
        Log("could not save alone: ", saved.message());
    }
    return outcome;
  }

 private:
  void AwaitOrderToGiveUp() {
    while (!is_done_.WaitForNotificationWithTimeout(kGiveUpPollPeriod)) {
      if (activity_.must_give_up()) return coordinator_->GiveUp();
    }
  }

  absl::Status ReadJob() {
    LS_TRY_ASSIGN(YamlNode tree, ParseYaml(config_.job_text, "job.yaml"));
    LS_TRY(LoadPlugins(tree, registry_));
    LS_TRY(LoadChosenDevice(config_.device, registry_));
    if (std::ranges::count(config_.communicators, kMpi) > 0 &&
        !registry_.Find<CommunicatorDef>(kMpi).ok())
      LS_TRY(LoadMpi(registry_));
    tree.Put({YamlNode::Kind::kScalar, "device", "--device", config_.device});
    const bool has_model = tree.Find("model") != nullptr;
    LS_TRY_ASSIGN(file_, (has_model ? ReadJobFile : ReadSetup)(registry_, std::move(tree)));
    file_.job.start = config_.start;
    file_.job.train.recompute = config_.recomputes;
    file_.job.train.shard = config_.is_sharded;
    file_.job.train.groups_follow_ranks = config_.groups_follow_ranks;
    return absl::OkStatus();
  }

  // Before there are threads, since it changes the environment.
  absl::Status AdoptCommunicators() {
    file_.communicators.clear();
    bool is_taken = false;
    for (const std::string& name : config_.communicators) {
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
    for (const std::string& text : config_.drills) {
      LS_TRY_ASSIGN(drills.emplace_back(), ParseDrill(text, config_.max_ranks));
    }
    fault_injector_.emplace(drills, CommunicatorLadder(registry_, file_.device).front());
    fault_injector_->TapProducts(registry_, device_->info().kind);
    const WorkerParts parts = {registry_,     config_,   file_,     *device_,
                               *coordinator_, launcher_, activity_, *fault_injector_};
    LS_TRY_ASSIGN(task_, CreateTaskFrom(parts));
    return absl::OkStatus();
  }

  // Exits at once, since tearing down needs the device. The job goes on as after any loss of a
  // rank, as it also should if a replacement finds the device closed or full.
  void ExitIfDeviceIsLost(const absl::Status& trouble) {
    if (trouble.ok()) return;
    const bool is_unfit = device_ == nullptr || IsOutOfDeviceMemory(trouble);
    if (is_unfit ? config_.incarnation == 0 : !device_->IsLost()) return;
    Log("stopped: ", trouble.message());
    _exit(kDeviceLostStatus);
  }

  // A worker that ends outside a group offers its state, unless it was evicted or a check has found
  // something beyond repair.
  absl::Status RunInGroups() {
    absl::Status trouble;
    while (true) {
      const absl::StatusOr<Group> group =
          coordinator_->Join(trouble, kJoinTimeout + file_.join_timeout);
      offers_state_ = !group.ok() && !absl::IsNotFound(group.status());
      if (!group.ok() && activity_.must_give_up()) return absl::OkStatus();
      if (absl::IsFailedPrecondition(group.status())) return absl::OkStatus();  // The job is over.
      LS_TRY(group.status());
      const Assignment& place = group->assignment;
      Log("rank ", place.rank, " of ", place.size, " in generation ", place.generation);
      const absl::StatusOr<Range> writers = launcher_.Enter(place.generation);
      const absl::StatusOr<WorkerTask::Next> next =
          writers.ok() ? task_->RunIn(*group, *writers) : writers.status();
      if (next.ok() && *next != WorkerTask::Next::kRegroup) {
        exit_reason_ = ExitReasonFor(*next);
        return absl::OkStatus();
      }
      LS_TRY(launcher_.Flush());
      trouble = next.status();
      ExitIfDeviceIsLost(trouble);
      if (!trouble.ok() && !IsLossOfGroup(trouble)) {
        offers_state_ = LeavesStateSound(FaultKindOf(trouble), trouble);
        return trouble;
      }
      activity_.Enter(Activity::Phase::kRecovery);
      Log("leaving generation ", place.generation, ": ",
          trouble.ok() ? "the group changes" : trouble.message());
    }
  }

  Registry& registry_;
  const WorkerConfig& config_;
  LauncherChannel& launcher_;
  ExitReason exit_reason_ = ExitReason::kStopped;
  JobFile file_;
  Activity activity_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<CoordinatorClient> coordinator_;
  std::optional<FaultInjector> fault_injector_;
  std::unique_ptr<WorkerTask> task_;
  bool offers_state_ = false;
  absl::Notification is_done_;
  std::thread watcher_;
};

absl::StatusOr<WorkerConfig> ReadWorkerConfig(const Fd& file) {
  LS_TRY_ASSIGN(const auto encoded, Mapping::Create(file, Mapping::Access::kRead));
  return DecodeMessage<WorkerConfig>(encoded->bytes());
}

absl::Status ConfigureAndRun(Registry& registry, int config_descriptor) {
  LS_TRY_ASSIGN(const WorkerConfig config, ReadWorkerConfig(Fd(config_descriptor)));
  // A program that a library starts must not keep the socket open.
  fcntl(config.channel_descriptor, F_SETFD, FD_CLOEXEC);
  // The channel is never destroyed, since any thread may crash until the process has ended.
  static LauncherChannel& launcher = *new LauncherChannel(Fd(config.channel_descriptor));
  CrashReporter::Install(launcher);
  absl::Status outcome = Worker(registry, config, launcher).Run();
  if (!outcome.ok()) launcher.SendFatalReason(FatalReason::kError);
  return outcome;
}

}  // namespace

absl::Status RunWorker(Registry& registry, int config_descriptor) {
  absl::Status outcome = ConfigureAndRun(registry, config_descriptor);
  Log(outcome.ok() ? "done" : "stopped: ", outcome.message());
  return outcome;
}

}  // namespace lockstep
