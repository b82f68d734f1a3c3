#ifndef LOCKSTEP_LAUNCHER_WORKER_LINK_TRIAL_H_
#define LOCKSTEP_LAUNCHER_WORKER_LINK_TRIAL_H_

#include <memory>
#include <string>

#include "core/collective/link_check.h"
#include "launcher/worker/task.h"

namespace lockstep {

struct LinkTrial {
  LinkVerdict verdict;
  std::unique_ptr<Communicator> communicator;  // It works if the verdict is complete.
};

// A collective call, for processes that will be discarded. It checks the paths under a communicator
// and, if those are sound, connects it and checks its links.
absl::StatusOr<LinkTrial> RunLinkTrial(const WorkerParts& parts, const std::string& name,
                                       Rendezvous& rendezvous);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_LINK_TRIAL_H_
