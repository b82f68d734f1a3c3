// Runs a job's workers on this machine.

#ifndef LOCKSTEP_LAUNCHER_SUPERVISOR_SUPERVISOR_H_
#define LOCKSTEP_LAUNCHER_SUPERVISOR_SUPERVISOR_H_

#include <optional>
#include <string>
#include <vector>

#include "core/base/attrs.h"
#include "core/files/input_files.h"
#include "launcher/cluster/machine.h"
#include "launcher/protocol/messages.h"
#include "launcher/protocol/worker_config.h"
#include "launcher/run/ending.h"
#include "launcher/system/process.h"

namespace lockstep {

struct WorkerSpec {
  int ranks = 1;  // The number of workers on this machine.
  Round round;
  WorkerConfig worker;  // The part that all workers have in common.
  const InputFiles& files;
  std::vector<std::string> log_paths;  // By local rank. If it is empty, no logs are kept.
  // A round that takes longer ends with DEADLINE_EXCEEDED.
  absl::Duration timeout = absl::InfiniteDuration();
  // For SuperviseAfterTrials: the communicators that need a trial, and whether the user chose one.
  Strings to_try;
  bool communicator_is_named = false;
  bool binds_cores = false;  // Gives each rank cores of its own, if there are enough.
  std::string memory_advice = "use fewer ranks";  // For a worker that is killed for lack of it.
};

// Receives what happens in a job, in order. An error from the observer ends the job at once.
class JobObserver {
 public:
  virtual ~JobObserver() = default;

  // Each record comes once, however many ranks have sent it.
  virtual absl::Status OnRecord(const Record& record) = 0;
  // `during` is what the lost worker was doing; see Activity.
  virtual void OnFault(absl::Time time, const decision::Survived& fault, const Strings& during) = 0;
  virtual void OnStall(absl::Time time, const Failure& stall) = 0;
  // The machine has its node number, and its workers are about to start.
  virtual absl::Status OnAssignment(const Machine&) { return absl::OkStatus(); }
  virtual void OnNote(const std::string& text) = 0;
  virtual absl::Status OnGroup(absl::Time, const decision::Formed&) { return absl::OkStatus(); }
  // Whether this machine keeps the run folder in the latest group.
  virtual bool keeps_folder() const { return false; }
  virtual absl::Status OnNotice(const Notice&) { return absl::OkStatus(); }
  // A worker with no group holds the state after `step`. Gives whether it is to save it.
  virtual bool WantsState(int64_t /*step*/) { return false; }
  virtual SaveStep PlanSave(const SaveRequest&) { return SaveStep::kUnsaved; }
  // The workers have been asked to save and stop.
  virtual void OnStopping(const std::string& /*signal*/, bool /*others_go_on*/) {}
  // That process has ended, and all its messages have been passed on.
  virtual void OnWorkerGone(int /*pid*/) {}
};

// Runs one round. A job that trains saves before it stops, unless Ctrl-C comes twice. No worker is
// left when this returns. Call it from the main thread.
absl::StatusOr<Outcome> Supervise(WorkerSpec spec, Machine& machine, JobObserver& observer);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SUPERVISOR_SUPERVISOR_H_
