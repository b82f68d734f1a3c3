// Runs a job's workers on this machine, with a coordinator for them.

#ifndef LOCKSTEP_LAUNCHER_SUPERVISOR_H_
#define LOCKSTEP_LAUNCHER_SUPERVISOR_H_

#include <optional>
#include <string>
#include <vector>

#include "core/base/attrs.h"
#include "core/cluster/membership.h"
#include "core/data/input_files.h"
#include "launcher/process.h"
#include "launcher/worker/options.h"
#include "launcher/worker/report.h"

namespace lockstep {

struct Launch {
  MembershipOptions membership;
  WorkerOptions worker;  // As far as all workers have them in common.
  std::string job_text;
  const InputFiles& files;
  std::vector<std::string> log_paths;                 // By slot. Empty: keep no logs.
  absl::Duration timeout = absl::InfiniteDuration();  // Then it ends with DEADLINE_EXCEEDED.
  Strings to_try;                                     // These two are for SuperviseAfterTrials.
  bool communicator_is_named = false;
};

// Hears what happens in a job, in order. An error from it ends the job at once.
class JobObserver {
 public:
  virtual ~JobObserver() = default;

  // One of the lines that all ranks produce.
  virtual absl::Status OnRecord(const std::string& line) = 0;
  // `during` is what the lost worker was doing; see Activity.
  virtual void OnFault(absl::Time time, const decision::Survived& fault, const Strings& during) = 0;
  virtual void OnStall(absl::Time time, const Failure& stall) = 0;
  virtual void OnCoordinator(const std::string& /*address*/) {}
  virtual void OnGroup(absl::Time, const decision::Formed&) {}
  virtual absl::Status OnReport(const Report&) { return absl::OkStatus(); }
  // The workers have been asked to save and stop.
  virtual void OnStopping(const std::string& /*signal*/) {}
  // No more will be heard from that process.
  virtual void OnWorkerGone(int /*pid*/) {}
};

struct Outcome {
  std::optional<std::string> stop_signal;  // The first.
  std::optional<Ending> ending;            // Empty if a signal ended the job at once.
  Strings during;                          // As in OnFault, for the ending's failure.
};

// A job that trains saves before it stops, unless Ctrl-C comes twice. No worker is left when this
// returns. Call it from the main thread.
absl::StatusOr<Outcome> Supervise(const Launch& launch, SignalWatch& signals,
                                  JobObserver& observer);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SUPERVISOR_H_
