// Only for this folder's sources and their tests.

#ifndef LOCKSTEP_CORE_CLUSTER_ROSTER_H_
#define LOCKSTEP_CORE_CLUSTER_ROSTER_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "core/cluster/round_state.h"

namespace lockstep {

// Which machines are part of a job. Like Membership, it never blocks, and time goes in as an
// argument. It is in one of three stages:
//
//   gathering   until enough machines have applied with the same facts
//   recalling   a machine has come from a job that an earlier coordinator served, and it waits
//               until most of that job's last group is back
//   running     the machines take rounds; others may come and go
//
// Once all its machines are gone, the next applicant begins a new job.
class Roster {
 public:
  struct Options {
    std::string server_host;  // If a launcher serves the coordinator: its host, and its nonce.
    uint64_t server_nonce = 0;
    std::function<void(const std::string&)> log;  // May be null.
  };

  // `first_node` must be above the numbers that any earlier coordinator gave.
  Roster(Options options, int64_t first_node)
      : options_(std::move(options)), next_node_(first_node) {}
  // For workers that have no launcher.
  Roster(const MembershipOptions& options, Instant now)
      : round_state_(std::make_shared<RoundState>(options, now)) {}

  absl::Status Poll(const v1::PollRequest& request, v1::PollReply& reply, Instant now);
  void Tick(Instant now);

  // UNAVAILABLE until the worker's machine is in the round.
  absl::StatusOr<std::shared_ptr<RoundState>> RoundStateOf(const Member& worker) const;
  const std::shared_ptr<RoundState>& round_state() const { return round_state_; }  // May be null.
  // Whether a machine other than the server's has yet to leave.
  bool has_other_machines(Instant now) const;

 private:
  enum class Stage { kGathering, kRecalling, kRunning };

  struct Machine {
    v1::PollRequest::Introduction introduction;
    v1::PollRequest latest;
    Instant heard;
    int64_t node = 0;  // 0 until it has a seat.
    bool is_in_round = false;
    bool has_applied = false;  // What it said last.
    int64_t events_received = 0;

    const v1::JoinRequest& join_request() const { return introduction.join_request(); }
  };

  std::string AdmissionDelay(const v1::PollRequest& request, Instant now);
  void StartOver(const v1::JoinRequest& first, Instant now);
  absl::Status Receive(const v1::PollRequest& request, Instant now);
  absl::Status CheckFits(const v1::JoinRequest& applicant) const;
  void Advance(Instant now);
  void StartJob();
  void Recall(Instant now);
  void Assign(Machine& machine);
  bool HasRoomFor(const Machine& machine) const;
  void BeginRound(const v1::Round& round, Instant now);
  void TakeIntoRound(Machine& machine, Instant now);
  void Apply(Machine& machine, Instant now);
  void Drop(uint64_t nonce, const std::string& how, Instant now);
  void Answer(const Machine& machine, v1::PollReply& reply) const;
  std::string DescribeWait(const Machine& machine) const;
  bool IsInThisRound(const Machine& machine) const;
  bool IsSilent(const Machine& machine, Instant now) const;
  bool IsGroupOutOfReach(Instant now) const;
  bool HasEnded() const { return round_state_ && round_state_->membership().ending(); }
  std::vector<Machine*> Assigned();
  absl::Duration timeout() const { return absl::Seconds(rules_.heartbeat_timeout_seconds()); }
  void Log(const std::string& line) const;

  Options options_;
  int64_t next_node_ = 0;
  bool has_heard_server_ = false;
  Instant last_tick_;
  bool is_holding_ = false;  // See Tick.

  Stage stage_ = Stage::kGathering;
  std::map<uint64_t, Machine> machines_;  // By nonce.
  std::set<uint64_t> dropped_;
  std::map<uint64_t, Instant> delayed_;  // Since when.
  std::vector<Failure> untold_;          // Losses from between two rounds.
  Instant last_arrival_;
  v1::JoinRequest rules_;  // The first machine's, with the facts that others have added.
  std::map<std::string, v1::JoinRequest> gone_;  // Those that left while it gathered, by name.
  std::string last_refusal_;
  std::string shortfall_;  // While recalling.
  v1::JobAgreement agreement_;
  std::string stopped_by_;

  v1::Round round_;
  v1::Group last_group_;  // An earlier coordinator's.
  std::shared_ptr<RoundState> round_state_;
  std::set<int64_t> nodes_in_round_ = {0};
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_ROSTER_H_
