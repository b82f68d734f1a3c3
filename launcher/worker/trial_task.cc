// Checks one communicator and the paths under it. The only record is the verdict.

#include "launcher/worker/link_trial.h"
#include "launcher/worker/task.h"

namespace lockstep {
namespace {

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

TaskOrError CreateTrialTask(const WorkerParts& parts) { return std::make_unique<TrialTask>(parts); }

}  // namespace lockstep
