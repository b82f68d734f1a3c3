// The process that is one rank. Only the launcher starts it.

#ifndef LOCKSTEP_LAUNCHER_WORKER_WORKER_H_
#define LOCKSTEP_LAUNCHER_WORKER_WORKER_H_

#include "core/plugin/registry.h"

namespace lockstep {

// Reads its WorkerConfig from that file, logs to standard error, and tells the coordinator how it
// ended. Call it once in a process.
absl::Status RunWorker(Registry& registry, int config_descriptor);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_WORKER_H_
