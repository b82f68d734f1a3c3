#ifndef LOCKSTEP_LAUNCHER_WORKER_TASK_H_
#define LOCKSTEP_LAUNCHER_WORKER_TASK_H_

#include "core/cluster/rpc/coordinator_client.h"
#include "core/files/input_files.h"
#include "core/plugin/registry.h"
#include "core/train/session.h"
#include "launcher/job_file/job_file.h"
#include "launcher/protocol/activity.h"
#include "launcher/protocol/channel.h"
#include "launcher/protocol/worker_config.h"
#include "launcher/worker/fault_injector.h"

namespace lockstep {

// What a worker has set up for its task, all of which outlives it.
struct WorkerParts {
  const Registry& registry;
  const WorkerConfig& config;
  const JobFile& file;
  Device& device;
  CoordinatorClient& coordinator;
  LauncherChannel& launcher;
  const Activity& activity;
  FaultInjector& fault_injector;
};

// What a worker does as a rank of each group in turn.
class WorkerTask {
 public:
  using Next = Session::Outcome;

  virtual ~WorkerTask() = default;

  // After an error for which IsLossOfGroup holds, it can go on in another group.
  // `writers` are the ranks that may write to this machine's run folder.
  virtual absl::StatusOr<Next> RunIn(const Group& group, Range writers) = 0;
  // Comes before the worker leaves, whether or not it has failed.
  virtual void Finish() {}
  // Comes last, if no group has saved the state and the launcher may want it.
  virtual absl::Status SaveAlone() { return absl::OkStatus(); }
};

using TaskOrError = absl::StatusOr<std::unique_ptr<WorkerTask>>;

TaskOrError CreateTrainingTask(const WorkerParts& parts);
TaskOrError CreateEvalTask(const WorkerParts& parts);
TaskOrError CreateBenchTask(const WorkerParts& parts);
TaskOrError CreateDoctorTask(const WorkerParts& parts);
TaskOrError CreateTrialTask(const WorkerParts& parts);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_TASK_H_
