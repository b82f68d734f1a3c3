#include "launcher/worker/link_trial.h"

#include "core/collective/ladder.h"
#include "launcher/worker/task.h"

namespace lockstep {
namespace {

// Checks one communicator and the paths under it. The only record is the verdict.
class TrialTask : public WorkerTask {
 public:
  explicit TrialTask(const WorkerParts& parts) : parts_(parts) {}

  absl::StatusOr<Next> RunIn(const Group& group, Range) override {
    if (group.assignment.must_stop) return Next::kStop;
    const std::string& name = parts_.file.communicators.front();
    LS_TRY_ASSIGN(LinkTrial found, RunLinkTrial(parts_, name, *group.rendezvous));
    found.communicator.reset();  // First, so that a crash in ending it fails the trial.
    parts_.launcher.AddRecord(TrialVerdict{found.verdict.ToStatus()});
    return Next::kFinish;
  }

 private:
  const WorkerParts parts_;
};

}  // namespace

absl::StatusOr<LinkTrial> RunLinkTrial(const WorkerParts& parts, const std::string& name,
                                       Rendezvous& rendezvous) {
  LS_TRY_ASSIGN(const CommunicatorDef* def, parts.registry.Find<CommunicatorDef>(name));
  LS_TRY_ASSIGN(LinkVerdict verdict, CheckPaths(*def, rendezvous, parts.device));
  if (!verdict.is_complete) return LinkTrial{std::move(verdict)};
  auto communicator = ConnectCommunicator(parts.registry, name, rendezvous, parts.device,
                                          parts.fault_injector.TapFor(name, rendezvous.rank()),
                                          parts.file.algorithm);
  LS_TRY_ASSIGN(verdict, CheckLinks(communicator, rendezvous, parts.device));
  return LinkTrial{std::move(verdict), std::move(communicator).value_or(nullptr)};
}

TaskOrError CreateTrialTask(const WorkerParts& parts) { return std::make_unique<TrialTask>(parts); }

}  // namespace lockstep
