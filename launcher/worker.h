// The process that is one rank. Only the launcher starts it.

#ifndef LOCKSTEP_LAUNCHER_WORKER_H_
#define LOCKSTEP_LAUNCHER_WORKER_H_

#include <string>
#include <vector>

#include "core/plugin/registry.h"

namespace lockstep {

struct WorkerOptions {
  std::string coordinator;
  int slot = 0;
  int threads = 1;
  int job_descriptor = -1;                         // Holds the text of job.yaml.
  std::vector<std::pair<int, std::string>> files;  // InputFiles' descriptors and their paths.
  std::string model_path;  // Where rank 0 leaves the trained weights. Empty: only evaluate.
};

// The command line that main.cc turns back into these options.
std::vector<std::string> WorkerArguments(const WorkerOptions& options);

// Logs to standard error, and tells the coordinator how it ended.
absl::Status RunWorker(const Registry& registry, const WorkerOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_H_
