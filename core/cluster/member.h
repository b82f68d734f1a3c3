// The types that workers, launchers and the coordinator share about a job's workers.

#ifndef LOCKSTEP_CORE_CLUSTER_MEMBER_H_
#define LOCKSTEP_CORE_CLUSTER_MEMBER_H_

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/time/time.h"
#include "core/base/status.h"

namespace lockstep {

// Time since some fixed moment, on a clock that never jumps.
using Instant = absl::Duration;

struct WorkerId {
  std::string host;
  int local_rank = 0;  // The worker's number among its machine's workers.
  int64_t node = 0;    // The machine's number, or 0 if the worker has no launcher.

  bool operator==(const WorkerId&) const = default;
  auto operator<=>(const WorkerId& other) const {
    return std::tie(node, host, local_rank) <=> std::tie(other.node, other.host, other.local_rank);
  }
};

// One worker process. Its replacement has the same id and the next incarnation.
struct Member {
  WorkerId id;
  int pid = 0;
  std::string device;
  int incarnation = 0;
  int round = 0;  // The number of the round that the worker was started for.
};

// How a worker leaves in good order.
enum class ExitReason {
  kStopped,   // The whole group has stopped early.
  kFinished,  // The worker has done all that the job asked.
  kDeparted,  // The others go on without it: its machine leaves, or its device is faulty.
};

// A worker's rank in one group.
struct Assignment {
  int64_t generation = 0;  // From 1.
  int rank = 0;
  int size = 0;
  bool must_stop = false;  // The group is only to save its state and leave.
  bool must_wait = false;  // The group is only to save its state and join again.
};

// What a worker is doing, as its heartbeats tell.
struct RankStatus {
  int64_t step = 0;  // The step under way; 0 before the first.
  std::string phase;
  std::string last_collective;  // With its number in the group's sequence.
  std::string waits_in;         // A collective or a barrier; empty if the worker is not waiting.

  bool operator==(const RankStatus&) const = default;
};

// One line of `lockstep status`.
struct RankInfo {
  Member member;
  RankStatus status;
  absl::Duration silence;  // The time since the worker's last heartbeat.
};

// Something that went wrong, whether or not the job survives it.
struct Failure {
  std::string kind;        // One of the kinds in core/base/fault.h.
  std::vector<int> ranks;  // The ranks at fault.
  int64_t step = 0;
  absl::Status status;  // The message names the ranks, the step and the cause.
  std::optional<Member> lost;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_MEMBER_H_
