// Decides which workers train together, which are replaced, and how a round ends. Membership is a
// pure state machine: messages and time go in, decisions come out, and it never blocks or reads a
// clock.

#ifndef LOCKSTEP_CORE_CLUSTER_MEMBERSHIP_H_
#define LOCKSTEP_CORE_CLUSTER_MEMBERSHIP_H_

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/cluster/barrier.h"
#include "core/cluster/member.h"

namespace lockstep {

struct MembershipOptions {
  int ranks = 1;
  int min_ranks = 1;
  int max_restarts = 0;  // The most replacements in the whole round.
  absl::Duration heartbeat_timeout = absl::Seconds(10);
  absl::Duration join_timeout = absl::Minutes(2);     // For a new process.
  absl::Duration rejoin_timeout = absl::Minutes(10);  // For a live rank whose group has ended.
  absl::Duration stall_timeout = absl::Seconds(30);   // See Watchdog.
  int min_machines = 1;
  std::string server_host;  // The job cannot go on without the host that serves its coordinator.
  // Whether too few ranks form a group to save their state, before they wait for replacements.
  bool saves_before_waiting = false;
};

namespace decision {

struct Formed {
  int64_t generation = 0;
  std::vector<Member> members;  // By rank.
};

// The process must be killed, and Membership::Exited must then be called.
struct Evict {
  Member member;
};

// A process must be started with this id and incarnation.
struct Start {
  Member member;
};

// A fault that does not fail the job. It is announced once the survivors have told their last
// steps.
struct Survived {
  Failure failure;
  bool replaced = false;
  bool must_stop = false;
};

}  // namespace decision

struct Decision {
  using What = std::variant<decision::Formed, decision::Evict, decision::Start, decision::Survived>;

  Instant at;  // When the decision's cause happened.
  What what;
};

struct Ending {
  std::optional<Failure> failure;
  std::optional<int> too_few_ranks;  // If too few ranks were left to go on, how many there were.
  bool finished = false;             // A group did all that the job asked.
};

// Whether a rank may still save its state after such a failure. It may not if a check has found
// wrong numbers and could not repair them. `kind` is empty for an error that is no fault.
bool LeavesStateSound(std::string_view kind, const absl::Status& error);

// The job goes on without this host's machines, because of a cut link.
struct LeftOut {
  std::string host;
  std::string why;  // "the link between a and b is cut"
};

// A group ends when one of its members is lost or asks to join again. The next forms once every
// member has asked or is gone, and never while the last could still be whole.
//
// A worker holds the state once it has told of a step. While all such workers are silent, no
// timeout runs, so the last of them is never evicted for its silence.
//
// Messages may be lost, late or repeated. An error from a method is the answer for the sender, as
// in proto/coordinator.proto.
class Membership {
 public:
  static constexpr int kChannels = 2;

  Membership(const MembershipOptions& options, Instant now);

  // Adds a worker that has been started, beyond the options' `ranks`.
  void Expect(const Member& member, Instant now);
  // Numbers the groups from `generation` + 1. Call it before any group has formed.
  void ContinueFrom(int64_t generation) { generation_ = generation; }

  absl::Status Heartbeat(const Member& member, int64_t step, Instant now);
  // Asks for a rank in a generation later than `after`. AssignmentOf gives the answer.
  absl::Status Join(const Member& member, int64_t after, const absl::Status& reason, Instant now);
  // Enters a barrier. BarrierValues gives the result.
  absl::Status Arrive(const Member& member, const Arrival& arrival, Instant now);
  // The worker's last call. An error in `outcome` would only repeat, so the worker is not replaced
  // and the job fails.
  absl::Status Leave(const Member& member, const absl::Status& outcome, Instant now,
                     ExitReason exit_reason = ExitReason::kFinished);
  // The process has ended; `how` reads as "was killed by SIGKILL".
  void Exited(const Member& member, const std::string& how, bool would_repeat, Instant now);
  // A machine is lost with all its workers, for good; `how` reads as "has left".
  void Abandon(int64_t node, const std::string& how, Instant now);
  // The process was stopped, as by SIGSTOP. If it has not called yet, its heartbeats are due from
  // this moment.
  void Suspended(const Member& member, Instant now);
  // The job is asked to stop, so nobody is worth replacing or waiting for. Silent holders of the
  // state get one more heartbeat timeout.
  void Stop(Instant now);
  // Applies the timeouts. Call it often: a long gap is taken for a pause of the coordinator
  // itself, which is not held against the workers. The workers of `silent_nodes` are not judged:
  // their machine will be heard again or be abandoned, which is then one fault.
  void Tick(Instant now, const std::set<int64_t>& silent_nodes = {});

  std::vector<Decision> TakeDecisions() { return std::exchange(decisions_, {}); }
  std::vector<LeftOut> TakeLeftOut() { return std::exchange(left_out_, {}); }

  // The latest group's generation, or 0 before the first.
  int64_t generation() const { return generation_; }
  // OK while that group lives. ABORTED says why it has ended.
  absl::Status HealthOf(int64_t generation) const;
  // Whether a worker waits outside a healthy group, whose ranks should then join again.
  bool newcomer_waits() const;
  // Empty while the worker has to wait.
  absl::StatusOr<std::optional<Assignment>> AssignmentOf(const Member& member, int64_t after) const;
  // Each rank's value, or null if the barrier is not complete.
  const std::vector<std::string>* BarrierValues(const Arrival& arrival) const;
  // Whether that machine holds the state, and no other that does is heard.
  bool HoldsLastState(int64_t node, Instant now) const;
  // Says who is waited for, once all holders of the state have been silent for the timeout.
  std::optional<Failure> SilenceOfHolders() const;
  // Empty while the job goes on. Later messages may still improve its account of a failure.
  std::optional<Ending> ending() const;

 private:
  enum class Stage { kStarting, kWaiting, kRanked, kEvicted, kGone };
  struct Worker {
    Member member;
    Stage stage = Stage::kStarting;
    Instant deadline;  // When the worker must have left this stage; may be infinite.
    std::optional<Instant> last_heard;
    std::optional<int> rank;  // In the latest group.
    bool gets_replaced = false;
    bool has_told_step = false;
    // These two are never postponed. The second is the end of its latest long gap between calls.
    Instant last_call = absl::InfiniteDuration();
    Instant was_away_until = -absl::InfiniteDuration();

    bool holds_state() const {
      return has_told_step && (stage == Stage::kRanked || stage == Stage::kWaiting);
    }
  };
  struct Cause {
    std::string kind;
    std::vector<int> ranks;
    std::string subject;  // Who did it, if the text does not say.
    absl::Status what;
    std::optional<Member> lost;
    Instant at;
    bool replaced = false;
  };

  absl::Status CheckKnown(const Member& member) const;
  absl::StatusOr<Worker*> Admit(const Member& member, Instant now);
  int Count(Stage stage) const;
  int CountComing() const;
  bool HasTooFewMachines() const;
  bool IsHeard(const Worker& worker, Instant now) const;
  // Whether the state would be lost with the chosen workers, as no other holder is heard.
  bool NeedsStateOf(absl::FunctionRef<bool(const Worker&)> is_chosen, Instant now) const;
  static Cause CauseFrom(const Worker& worker, absl::Status what, Instant now);
  Failure ToFailure(const Cause& cause) const;

  void Lose(Worker& worker, const std::string& how, Instant now);
  void MarkGone(Worker& worker, Instant now);
  void Fail(Cause cause, Instant now);
  void EndGroup(const absl::Status& reason, Instant now);
  void Postpone(absl::Duration delay, Instant now);
  void CheckDeadlines(Worker& worker, Instant now);
  void Advance(Instant now);
  void MendCutLink(Instant now);
  void CountFruitlessGroup(Instant now);
  void AnnounceFaults(bool must_stop);
  void Form(bool must_stop, Instant now);

  MembershipOptions options_;
  Instant join_deadline_;
  Instant last_tick_;
  int restarts_left_;
  bool is_stopping_ = false;
  bool has_formed_ = false;
  std::map<WorkerId, Worker> workers_;
  std::vector<Decision> decisions_;
  std::vector<LeftOut> left_out_;
  std::map<std::string, int> cuts_by_host_;
  Instant spares_holders_until_ = absl::InfiniteDuration();
  absl::Duration holders_awaited_;  // For how long no timeout has run, because all are silent.

  // The latest group.
  int64_t generation_ = 0;
  int size_;
  bool must_stop_ = false;
  absl::Status health_;
  bool could_be_whole_ = false;  // No member is known to have left the group.
  int64_t step_ = 0;             // The furthest step that any worker has told.
  std::array<BarrierSequence, kChannels> barriers_;
  std::vector<Cause> faults_;          // Not announced yet.
  bool is_being_repaired_ = false;     // A member ended the group for a fault that workers repair.
  bool was_departed_from_ = false;     // A member left with ExitReason::kDeparted.
  std::optional<Cause> member_error_;  // The error with which a member ended the group.
  std::optional<Cause> cut_;           // The first cut link that a member has reported.

  // How many groups in a row have ended with a member's error at `fruitless_step_`.
  int fruitless_groups_ = 0;
  int64_t fruitless_step_ = 0;
  std::optional<Cause> fatal_;  // The first fault that fails the job.
  // If a worker left with the fatal error: how many of its group have not left with the same one.
  // An error that all ranks share is blamed on none of them.
  std::optional<int> yet_to_share_fatal_;
  bool over_ = false;
  bool finished_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_MEMBERSHIP_H_
