// How a job has ended, and what its launcher says about that.

#ifndef LOCKSTEP_LAUNCHER_RUN_ENDING_H_
#define LOCKSTEP_LAUNCHER_RUN_ENDING_H_

#include <optional>
#include <string>

#include "core/base/attrs.h"
#include "core/cluster/machine.h"
#include "launcher/system/process.h"

namespace lockstep {

// How the workers on this machine have ended.
struct Outcome {
  // Whether the job has ended on all machines, rather than going on without this one.
  bool is_over() const { return ending && (!has_departed || ending->finished); }

  std::optional<std::string> stop_signal;  // The first signal that asked them to stop.
  std::optional<Ending> ending;            // Empty if a signal ended the job at once.
  Strings during;             // What the lost worker of the ending's failure was doing.
  bool has_departed = false;  // The signal was for this machine only.
};

// What this launcher knows of the run folder.
struct FolderState {
  bool is_in_cluster = false;
  bool is_kept_here = false;
  bool is_guest = false;     // See FolderKeeper::WantsState.
  std::string other_keeper;  // The host that keeps the folder, if it is another.
  bool is_as_found = false;  // See RunFolder::is_as_found.
  // The step and the path of the newest checkpoint.
  std::optional<int64_t> saved_step;
  std::string saved_path;
  // Where the run is, if that is not where the user put it, and whether that is a rescue folder.
  std::string new_name;
  bool is_rescued = false;
  // How the latest save of each kind went.
  absl::Status checkpoint;
  absl::Status best;
  std::optional<absl::Status> model;
};

// What a job needs in order to go on after a loss.
struct JobMinimum {
  bool outlives_ranks = true;  // See CommunicatorDef::outlives_peers.
  int ranks = 1;
  int machines = 1;
  int ranks_that_fit = 1;  // With fewer, a share of the batch or of the state is too large.
  bool is_sharded = false;
};

struct Explanation {
  ExitCode code;
  std::string message;             // Empty if the run is done.
  std::optional<Failure> failure;  // The fault that stopped the run, for the metrics.
};

// Gives a command of Lockstep's on a folder, as a shell would take it.
std::string CommandOnFolder(std::string_view command, const std::string& folder,
                            std::string_view flags);
// Gives the command that goes on with the run in `folder`.
std::string ResumeCommand(const std::string& folder);

// Decides the exit status and the last message of `lockstep train`. It has no side effects.
Explanation ExplainEnding(const absl::StatusOr<Outcome>& outcome, int64_t last_step,
                          const FolderState& folder, const JobMinimum& minimum);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_ENDING_H_
