// The types that a launcher and the coordinator share about a job's machines. A machine is one
// launcher with its workers; several machines may share a computer.

#ifndef LOCKSTEP_CORE_CLUSTER_MACHINE_H_
#define LOCKSTEP_CORE_CLUSTER_MACHINE_H_

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/cluster/membership.h"

namespace lockstep {

// A setting or an input that must be the same on all machines.
struct Fact {
  std::string key;
  std::string value;  // Empty if this machine cannot know it.
  std::string file;   // The file's path, if the value is the hash of a file.
};

// What a machine says about itself when it asks to join a job.
struct JoinRequest {
  std::string host;
  int ranks = 1;
  std::optional<int> task;  // The machine's number under a scheduler.
  int min_machines = 1;     // The job needs this many to start.
  int max_machines = 1;
  bool is_elastic = false;  // If set, the job also stops when it has fewer than `min_machines`.
  absl::Duration heartbeat_timeout = absl::Seconds(10);
  std::vector<Fact> facts;

  std::string run;             // The run that the machine holds a checkpoint of, if any.
  int64_t progress = 0;        // The machine with the most progress becomes the leader.
  std::string starting_point;  // The job takes the leader's. The coordinator does not read it.
  int64_t job_id = 0;          // If not 0, the machine joins only that job.
};

// What is decided once, when enough machines have joined for the job to start.
struct JobAgreement {
  int64_t job_id = 0;  // Differs each time that a job is started.
  std::string leader;  // The leader's host.
  std::string starting_point;
  std::string run;   // The leader's run, or a new one if it has none.
  int machines = 1;  // At the start, as is `ranks`.
  int ranks = 1;
  int max_ranks = 1;  // The job never grows beyond this.

  bool operator==(const JobAgreement&) const = default;
};

struct NodeAssignment {
  int64_t node = 0;  // No number is given twice, and later machines get higher ones.
  JobAgreement agreement;
};

// One set of workers started on every machine. A job may run several rounds in turn, such as trials
// of its links and then the training.
struct Round {
  std::string name;              // Must be the same on all machines.
  std::optional<int> min_ranks;  // By default, all ranks that the job started with.
  int max_restarts = 0;
  absl::Duration stall_timeout = absl::Seconds(30);
  bool takes_newcomers = false;  // Whether machines may join while the round runs.
  int number = 0;                // From 1. Poller::AskFor sets it.
  // What the launcher of a machine that joins late must know. The coordinator does not read it.
  std::string plan;
  bool is_sharded = false;  // Whether the state is sharded. It is if any machine asks for that.
  int min_ranks_if_sharded = 1;
};

struct WorkerExit {
  Member member;
  std::string how;                        // "was killed by SIGKILL"
  bool would_repeat = false;              // Whether a replacement would fail in the same way.
  std::optional<ExitReason> exit_reason;  // Set if the worker left in good order.
};

// Something that a launcher must record or do.
struct ClusterEvent {
  struct Stall {
    Failure failure;
  };

  absl::Time time;
  std::variant<decision::Formed, decision::Evict, decision::Start, decision::Survived, Stall> what;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_MACHINE_H_
