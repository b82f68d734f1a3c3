// Checks one communicator and the paths under it. The one record is the verdict, by PackStatus.

#include "core/base/fault.h"
#include "core/collective/ladder.h"
#include "core/collective/link_check.h"
#include "launcher/worker/task.h"

namespace lockstep {
namespace {

class TrialTask : public WorkerTask {
 public:
  explicit TrialTask(const WorkerParts& parts) : parts_(parts) {}

  absl::StatusOr<Next> RunIn(const Group& group) override {
    if (group.assignment.must_stop) return Next::kLeave;
    const std::string& name = parts_.file.communicators.front();
    Rendezvous& rendezvous = *group.rendezvous;
    LS_TRY_ASSIGN(const CommunicatorDef* def, parts_.registry.Find<CommunicatorDef>(name));
    LS_TRY_ASSIGN(LinkVerdict verdict, CheckPaths(*def, rendezvous, parts_.device));
    if (verdict.ToStatus().ok()) {
      const auto communicator =
          ConnectCommunicator(parts_.registry, name, rendezvous, parts_.device,
                              parts_.saboteur.TapFor(name, rendezvous.rank()));
      LS_TRY_ASSIGN(verdict, CheckLinks(communicator, rendezvous, parts_.device));
    }
    parts_.coordinator.AddRecord(PackStatus(verdict.ToStatus()));
    return Next::kLeave;
  }

 private:
  const WorkerParts parts_;
};

}  // namespace

TaskOrError CreateTrialTask(const WorkerParts& parts) { return std::make_unique<TrialTask>(parts); }

}  // namespace lockstep
