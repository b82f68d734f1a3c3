// Who is in the job, and why it failed. A pure state machine: messages and time go in, decisions
// come out, and it never blocks or reads a clock.

#ifndef LOCKSTEP_CORE_CLUSTER_MEMBERSHIP_H_
#define LOCKSTEP_CORE_CLUSTER_MEMBERSHIP_H_

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/base/status.h"

namespace lockstep {

// Time since some fixed moment, on a clock that never jumps.
using Instant = absl::Duration;

struct WorkerId {
  std::string host;
  int slot = 0;  // Among the host's workers.

  auto operator<=>(const WorkerId&) const = default;
};

struct Member {
  WorkerId id;
  int pid = 0;
  std::string device;
};

struct MembershipOptions {
  int ranks = 1;
  absl::Duration join_timeout = absl::Minutes(2);
  absl::Duration heartbeat_timeout = absl::Seconds(10);
};

// Why the group failed.
struct Failure {
  std::string kind;        // One of core/base/fault.h.
  std::vector<int> ranks;  // Those at fault.
  int64_t step = 0;
  absl::Status status;  // The message names the ranks, the step and the cause.
};

// A group forms when all workers have joined, and ends when all have left or at its first failure.
// Messages may be repeated. An error from a method is the answer for the sender: ABORTED once the
// group has failed, NOT_FOUND for a stranger.
class Membership {
 public:
  Membership(MembershipOptions options, Instant now);

  absl::Status Join(const Member& member, Instant now);
  absl::Status Heartbeat(const WorkerId& id, int64_t step, Instant now);
  // The worker reached its `sequence`th barrier. See BarrierValues.
  absl::Status Arrive(const WorkerId& id, int64_t sequence, const std::string& name,
                      std::string value, absl::Duration timeout, Instant now);
  absl::Status Leave(const WorkerId& id, int64_t step, const absl::Status& outcome);
  // The worker's process has ended; `how` reads as "was killed by SIGKILL".
  void Exited(const WorkerId& id, const std::string& how);
  // Applies the timeouts. Call it often: a long gap is taken for a pause of the coordinator
  // itself, which is not held against the workers.
  void Tick(Instant now);

  // 0 until the group has formed.
  int64_t generation() const { return generation_; }
  // In rank order once the group has formed.
  std::vector<Member> members() const;
  std::optional<int> RankOf(const WorkerId& id) const;
  // What each rank brought to the barrier, or null if it is not complete.
  const std::vector<std::string>* BarrierValues(int64_t sequence) const;
  int64_t furthest_step() const;

  // The best account so far. One rank's death makes the others fail too, and their reports may
  // come first, so a later message can replace a symptom with its cause.
  std::optional<Failure> failure() const;
  absl::Status health() const;

 private:
  struct State {
    Member member;
    Instant last_heard;
    int64_t step = 0;
    std::optional<absl::Status> outcome;  // Set when it leaves.
    std::optional<std::string> arrival;   // What it brought to the open barrier.
  };
  struct OpenBarrier {
    std::string name;
    int first_rank;
    absl::Duration timeout;
    Instant deadline;
  };
  struct Cause {
    std::string kind;
    std::vector<int> ranks;
    std::string subject;  // Who did it, if the text does not say.
    absl::Status what;
    bool is_symptom = false;
  };

  absl::StatusOr<int> Find(const WorkerId& id) const;
  std::string Describe(int rank) const;
  std::vector<int> MissingFromBarrier() const;
  void CloseBarrierIfDecided();
  void Fail(Cause cause);

  MembershipOptions options_;
  Instant join_deadline_;
  Instant last_tick_;
  int64_t generation_ = 0;
  std::vector<State> states_;  // Sorted by id, so once all have joined the index is the rank.
  std::optional<OpenBarrier> barrier_;
  int64_t barriers_done_ = 0;
  std::vector<std::string> last_barrier_values_;
  std::optional<Cause> cause_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_MEMBERSHIP_H_
