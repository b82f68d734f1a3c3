#ifndef LOCKSTEP_CORE_CLUSTER_ROUNDS_H_
#define LOCKSTEP_CORE_CLUSTER_ROUNDS_H_

#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/cluster/coordinator_restart.h"
#include "core/cluster/poll.h"
#include "core/cluster/round_state.h"

namespace lockstep {

// Takes a job's machines through its rounds. A round begins when all of them have asked for it. In
// a round, the launchers' word about their workers goes to the membership, and its events go back.
class Rounds {
 public:
  explicit Rounds(WallClock wall_clock) : wall_clock_(std::move(wall_clock)) {}

  const Round& current() const { return round_; }  // Its number is 0 before the first round.
  // Null before the first round. Calls that wait share it, so it may outlive its round.
  const std::shared_ptr<RoundState>& state() const { return state_; }
  bool has_ended() const { return state_ && state_->membership().ending(); }
  bool takes_newcomers() const;
  // False again once the machine has asked for the next round.
  bool Includes(const MachineRecord& machine) const;
  bool Includes(const Member& worker) const;

  // `defaults` are the options that a Round does not set.
  void BeginNextIfAllAsk(MachineTable& machines, const MembershipOptions& defaults, Instant now);
  // Goes on with the round of an earlier coordinator, if it had begun one.
  void Resume(const RecalledJob& job, MachineTable& machines, const MembershipOptions& defaults,
              Instant now);
  // Begins a round for workers that have no launcher. Their node and round numbers are 0.
  void BeginWithoutMachines(const MembershipOptions& options, Instant now);
  // Takes a machine that joined late into the current round, once it asks for that round.
  void TakeInIfAsking(MachineRecord& machine, Instant now);

  // Acts on the latest request of a machine that the round includes.
  void Apply(MachineRecord& machine, Instant now);
  // Gives up on a machine and its workers; `how` reads as "has left".
  void Lose(const MachineRecord& machine, const std::string& how, Instant now);
  // Applies the workers' timeouts, and forgets the events that all machines have received.
  void Tick(const MachineTable& machines, const std::set<int64_t>& silent_nodes, Instant now);

  // Fills in what a machine with a node number needs to know about the rounds.
  void Answer(const MachineRecord& machine, PollReply& reply) const;

 private:
  void Begin(const Round& round, MachineTable& machines, MembershipOptions options, Instant now);
  void TakeIn(MachineRecord& machine, Instant now);

  WallClock wall_clock_;
  Round round_;
  std::shared_ptr<RoundState> state_;
  std::set<int64_t> nodes_;            // The nodes that were taken into the current round.
  decision::Formed recalled_group_;    // The round's last group under an earlier coordinator.
  std::vector<Failure> early_losses_;  // Machines lost before any round could announce it.
  std::string stopped_by_;             // "SIGTERM on node2"
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ROUNDS_H_
