// Runs a job's workers on this machine, with a coordinator for them.

#ifndef LOCKSTEP_LAUNCHER_SUPERVISOR_H_
#define LOCKSTEP_LAUNCHER_SUPERVISOR_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/cluster/membership.h"
#include "core/data/input_files.h"

namespace lockstep {

struct Launch {
  MembershipOptions membership;
  int threads = 1;
  std::string communicator;
  std::string job_text;
  const InputFiles& files;
  std::string model_path;              // As in WorkerOptions.
  std::vector<std::string> log_paths;  // By rank. Empty: keep no logs.
};

// Neither is set if every worker finished.
struct Outcome {
  std::optional<std::string> stop_signal;
  std::optional<Failure> failure;
};

// Passes each membership, step and eval event to `on_event`; an error from that ends the job. No
// worker is left when it returns. Call it from the main thread, before any other is started.
absl::StatusOr<Outcome> Supervise(const Launch& launch,
                                  const std::function<absl::Status(const std::string&)>& on_event);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SUPERVISOR_H_
