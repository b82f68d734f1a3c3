#ifndef LOCKSTEP_CORE_CLUSTER_ROSTER_H_
#define LOCKSTEP_CORE_CLUSTER_ROSTER_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "core/cluster/admission.h"
#include "core/cluster/coordinator_restart.h"
#include "core/cluster/poll.h"
#include "core/cluster/rounds.h"

namespace lockstep {

// The coordinator's record of which machines are part of a job. Like Membership, it is a pure state
// machine: it never blocks, and time and randomness come from its owner. It notices silent machines
// itself, and leaves each stage of a job to one class:
//
//   gathering   Admission waits until enough machines have joined with the same facts.
//   recalling   A machine has come from a job that an earlier coordinator served.
//               CoordinatorRestart waits until most of that job's last group is back.
//   running     Rounds takes the machines through their rounds. Others may come and go.
//
// Once all machines of a job are gone, the next machine to arrive begins a new job.
class Roster {
 public:
  struct Options {
    WallClock wall_clock;
    std::function<uint64_t()> random;
    // The host and the nonce of the launcher that serves the coordinator, if one does.
    std::string server_host;
    uint64_t server_nonce = 0;
    std::function<void(const std::string&)> log;  // May be null.
    // A job with fewer than its most machines waits this long for another before it starts. This
    // must be longer than an earlier job's machines need to find a coordinator that has restarted.
    absl::Duration settling_time = absl::Seconds(3);
  };

  // `first_node` must be above all node numbers and job ids that an earlier coordinator gave.
  Roster(Options options, int64_t first_node);
  // Serves one round of workers that have no launcher.
  Roster(Options options, const MembershipOptions& membership, Instant now);

  // An error is the answer for the launcher, as in proto/coordinator.proto.
  absl::StatusOr<PollReply> Poll(const PollRequest& request, Instant now);
  // Applies the timeouts. Call it often: a long gap is taken for a pause of the coordinator itself,
  // which is not held against the machines.
  void Tick(Instant now);

  // UNAVAILABLE until the worker's machine is in the round.
  absl::StatusOr<std::shared_ptr<RoundState>> RoundStateOf(const Member& worker) const;
  // Null before the first round.
  const std::shared_ptr<RoundState>& round_state() const { return rounds_.state(); }
  // Whether a machine of the job, other than the serving one, has yet to leave.
  bool has_other_machines(Instant now) const;

 private:
  // A host that was left out for a cut link. Each try costs the job a timeout, so each wait before
  // the next is longer.
  struct Ban {
    std::string why;
    absl::Duration length;
    Instant until;
  };

  bool is_running() const { return admission_.agreement() && !restart_; }
  absl::Duration timeout() const { return admission_.heartbeat_timeout(); }

  void BeginNextJob(const JoinRequest& first, Instant now);
  absl::Status Admit(uint64_t nonce, const Introduction& newcomer, Instant now);
  void Advance(Instant now);
  MembershipOptions MembershipDefaults() const;
  void DropLeftOut(Instant now);
  const Ban* BanOn(const MachineRecord& machine, Instant now) const;
  bool IsWorthWaitingFor(const MachineRecord& silent, Instant now) const;
  void Recall(Instant now);
  void Drop(uint64_t nonce, const std::string& how, Instant now);
  absl::Status Answer(uint64_t nonce, PollReply& reply, Instant now);
  bool IsSilent(const MachineRecord& machine, Instant now) const;
  bool IsGroupOutOfReach(Instant now) const;
  void Log(const std::string& line) const;

  Options options_;
  bool has_heard_server_ = false;
  Instant last_tick_;
  bool was_group_out_of_reach_ = false;

  MachineTable machines_;
  std::set<uint64_t> dropped_;       // The nonces of machines that the job has gone on without.
  std::map<std::string, Ban> bans_;  // By host.
  Admission admission_;
  std::optional<CoordinatorRestart> restart_;  // Set while recalling.
  Rounds rounds_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ROSTER_H_
