// The process that is one rank. Only the launcher starts it.

#ifndef LOCKSTEP_LAUNCHER_WORKER_WORKER_H_
#define LOCKSTEP_LAUNCHER_WORKER_WORKER_H_

#include "core/plugin/registry.h"
#include "launcher/protocol/options.h"

namespace lockstep {

// Logs to standard error, and tells the coordinator how it ended.
absl::Status RunWorker(Registry& registry, const WorkerOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_WORKER_H_
