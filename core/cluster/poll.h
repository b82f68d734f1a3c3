// The one call that a launcher makes to the coordinator, again and again, and what the coordinator
// keeps of it. Poller is the launcher's side of the call, and Roster is the coordinator's.

#ifndef LOCKSTEP_CORE_CLUSTER_POLL_H_
#define LOCKSTEP_CORE_CLUSTER_POLL_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/cluster/machine.h"

namespace lockstep {

// The machine whose launcher serves the coordinator. It is empty if the coordinator runs alone.
struct ServingMachine {
  std::string host;
  int64_t node = 0;
};

// What a coordinator needs to know about a machine that is new to it. A coordinator keeps nothing
// on disk, so a machine that is in a job already also repeats what an earlier coordinator told it.
struct Introduction {
  JoinRequest join_request;
  std::optional<NodeAssignment> assignment;  // Set if the machine is rejoining.
  decision::Formed last_group;               // Its generation is 0 if the machine knows of none.
  ServingMachine server;
};

struct PollRequest {
  uint64_t nonce = 0;  // Tells machines apart, whatever their host names.
  std::optional<Introduction> introduction;
  std::string stop_signal;  // Set once the machine wants the whole job to stop.
  bool is_leaving = false;

  // The round that the machine is in or is ready for, and the machine's state in that round.
  Round round;
  bool has_started = false;  // Whether it has started its workers.
  std::vector<Member> running;
  std::vector<Member> suspended;
  std::vector<WorkerExit> exits;  // Repeated until a reply has `took_exits`.
  int64_t events_received = 0;
};

struct PollReply {
  absl::Duration period;  // Until the next call.
  bool needs_introduction = false;
  bool is_dropped = false;  // The job has gone on without the machine.
  std::string waits_for;    // Why the machine has to wait, if it does.
  int64_t job_id = 0;       // The job that the machine is in or waits to join; 0 before it starts.

  // These are set once the machine is part of a running job.
  std::optional<NodeAssignment> assignment;
  ServingMachine server;
  Round round;  // The latest that has begun.
  std::string stopped_by;
  std::optional<decision::Formed> last_group;  // Only until the machine has started its workers.

  // These are set while the machine is in the round that it asked for.
  bool is_in_round = false;
  bool took_exits = false;
  std::vector<ClusterEvent> events;  // Repeated until a request acknowledges them.
  int64_t events_received = 0;       // The next request acknowledges with this number.
  std::optional<Ending> ending;
};

// What the coordinator knows about one machine.
struct MachineRecord {
  Introduction introduction;
  PollRequest latest;  // Without its introduction.
  Instant heard;
  int64_t node = 0;  // 0 until the machine is part of the job.
  bool was_taken_into_round = false;
  int64_t events_received = 0;

  const JoinRequest& join_request() const { return introduction.join_request; }
  bool has_node() const { return node != 0; }
};

using MachineTable = std::map<uint64_t, MachineRecord>;  // By nonce.

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_POLL_H_
