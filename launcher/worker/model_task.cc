#include "launcher/worker/model_task.h"

#include "core/base/fault.h"
#include "launcher/job_file/graph_model.h"
#include "launcher/job_file/memory.h"

namespace lockstep {

absl::Status ModelTask::Plan(Mode mode) {
  const WorkerConfig& config = parts_.config;
  for (const auto& [descriptor, path] : config.files) inputs_.Adopt(path, Fd(descriptor));
  PlanOptions sizes = PlanOptionsOf(parts_.file, config.ranks, mode);
  sizes.max_ranks = config.max_ranks;
  sizes.fewest_shards = config.fewest_shards;
  JobFile file = parts_.file;
  LS_TRY(ShareGraph(file, inputs_));
  LS_TRY_ASSIGN(plan_, JobPlan::Create(parts_.registry, file.job, sizes, inputs_));
  return absl::OkStatus();
}

absl::StatusOr<WorkerTask::Next> ModelTask::RunIn(const Group& group, Range writers) {
  absl::StatusOr<Next> next = ConnectAndWork(group, writers);
  LS_TRY(AdviseOnMemory(*plan_, parts_.device.info().kind, next.status()));
  return next;
}

absl::StatusOr<WorkerTask::Next> ModelTask::ConnectAndWork(const Group& group, Range writers) {
  if (group.assignment.generation > 1) parts_.activity.Enter(Activity::Phase::kRecovery);
  LS_TRY(BeginGroup(group, writers));
  if (repairs_.is_device_faulty()) return Next::kDepart;
  const bool must_stop = group.assignment.must_stop || !repairs_.incurable().ok();
  LS_TRY_ASSIGN(auto connected,
                repairs_.Connect(*group.rendezvous, parts_.device, parts_.fault_injector,
                                 parts_.activity.step(), must_stop));
  const std::unique_ptr<Communicator> communicator =
      Trace(std::move(connected), parts_.activity.trace(), timeline());
  absl::StatusOr<Next> next =
      Work({parts_.device, *communicator, *group.rendezvous, timeline()}, must_stop);
  // A further finding would only bring another attempt at the same save, for ever.
  if (next.ok() || Repairs::CanTry(next.status())) LS_TRY(repairs_.incurable());
  if (!Repairs::CanTry(next.status())) return next;
  repairs_.Note(next.status(), parts_.activity.step());
  return AsFault(FaultKindOf(next.status()), absl::AbortedError(next.status().message()));
}

}  // namespace lockstep
