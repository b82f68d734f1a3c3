#ifndef LOCKSTEP_LAUNCHER_WORKER_MODEL_TASK_H_
#define LOCKSTEP_LAUNCHER_WORKER_MODEL_TASK_H_

#include <memory>

#include "core/train/job_plan.h"
#include "launcher/worker/repairs.h"
#include "launcher/worker/task.h"

namespace lockstep {

// What training and evaluation share: the job's plan, and a checked communicator in each group. A
// check's finding ends the group, and the next group repairs it.
class ModelTask : public WorkerTask {
 public:
  absl::StatusOr<Next> RunIn(const Group& group, Range writers) final;

 protected:
  explicit ModelTask(const WorkerParts& parts)
      : parts_(parts), repairs_(parts.registry, parts.file, parts.device, parts.launcher) {}

  absl::Status Plan(Mode mode);

  // RunIn calls these two in turn. Both are collective, and the first must call Repairs::Agree.
  virtual absl::Status BeginGroup(const Group& group, Range writers) = 0;
  virtual absl::StatusOr<Next> Work(const RankContext& rank, bool must_stop) = 0;
  // Where the group's work is timed, if anywhere.
  virtual Timeline* timeline() { return nullptr; }

  const WorkerParts parts_;
  InputFiles inputs_;
  std::unique_ptr<JobPlan> plan_;
  Repairs repairs_;

 private:
  absl::StatusOr<Next> ConnectAndWork(const Group& group, Range writers);
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_MODEL_TASK_H_
