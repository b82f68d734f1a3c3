// The words in which a launcher and the coordinator speak of a job's machines. A machine is one
// launcher with its workers; several may share a computer.

#ifndef LOCKSTEP_CORE_CLUSTER_MACHINE_H_
#define LOCKSTEP_CORE_CLUSTER_MACHINE_H_

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/cluster/membership.h"

namespace lockstep {

// Something that all machines must have alike.
struct Fact {
  std::string key;
  std::string value;  // Empty if this machine cannot know it.
  std::string file;   // If the value is a hash of one.
};

// What a machine says of itself when it asks to join.
struct JoinRequest {
  std::string host;
  int ranks = 1;
  std::optional<int> task;  // Its number under a scheduler.
  int min_machines = 1;     // To start with.
  int max_machines = 1;
  bool is_elastic = false;  // The job also stops when it has fewer than `min_machines`.
  absl::Duration heartbeat_timeout = absl::Seconds(10);
  std::vector<Fact> facts;

  std::string run;       // That it holds a checkpoint of, if any.
  int64_t progress = 0;  // The machine with the most leads: its offer becomes the job's.
  std::string starting_point;
  int64_t job_id = 0;  // If set, it joins only that one.
};

// What is settled when enough machines have come.
struct JobAgreement {
  int64_t job_id = 0;  // Differs each time that a job is started.
  std::string leader;
  std::string starting_point;
  std::string run;  // The leader's, or else a new one.
  int machines = 1;
  int ranks = 1;
  int max_ranks = 1;  // That there can ever be.
};

struct NodeAssignment {
  int64_t node = 0;  // Never given twice. Later machines have higher ones.
  JobAgreement agreement;
};

// One set of workers on every machine. A job may take several in turn, as for trials.
struct Round {
  std::string name;              // The same on all machines.
  std::optional<int> min_ranks;  // Default: all.
  int max_restarts = 0;
  absl::Duration stall_timeout = absl::Seconds(30);
  bool takes_newcomers = false;
};

struct WorkerExit {
  Member member;
  std::string how;  // "was killed by SIGKILL"
  bool would_repeat = false;
  std::optional<ExitReason> exit_reason;  // If it left in good order.
};

// Something for a launcher to record or to do.
struct ClusterEvent {
  struct Stall {
    Failure failure;
  };

  absl::Time time;
  std::variant<decision::Formed, decision::Evict, decision::Start, decision::Survived, Stall> what;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_MACHINE_H_
