// Communicators that need a process of their own (see CommunicatorDef) are tried before the job.

#ifndef LOCKSTEP_LAUNCHER_SUPERVISOR_TRIALS_H_
#define LOCKSTEP_LAUNCHER_SUPERVISOR_TRIALS_H_

#include "launcher/supervisor/supervisor.h"

namespace lockstep {

// After this long, the processes of a trial are killed.
absl::Duration TrialTimeout();

// Tries the communicators in `spec.to_try` until one passes, and then supervises the job without
// the others.
absl::StatusOr<Outcome> SuperviseAfterTrials(WorkerSpec spec, Machine& machine,
                                             JobObserver& observer);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SUPERVISOR_TRIALS_H_
