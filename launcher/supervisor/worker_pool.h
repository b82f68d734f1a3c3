#ifndef LOCKSTEP_LAUNCHER_SUPERVISOR_WORKER_POOL_H_
#define LOCKSTEP_LAUNCHER_SUPERVISOR_WORKER_POOL_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "launcher/protocol/activity.h"
#include "launcher/protocol/channel.h"
#include "launcher/supervisor/supervisor.h"

namespace lockstep {

// The worker processes on this machine, at most one for each local rank. The destructor kills them.
// A member that belongs to another machine is ignored. The pool owns the memory of the workers'
// snapshot, which so outlives any of them.
class WorkerPool {
 public:
  using Messages = std::vector<std::pair<Member, WorkerMessage>>;

  static absl::StatusOr<WorkerPool> Create(const WorkerSpec& spec);

  // Call it before the first Start.
  void SetSharding(bool is_sharded) { config_.is_sharded = is_sharded; }
  absl::Status Start(const Member& member);
  // No more messages are received from that worker.
  void Kill(const Member& member);
  // Workers that start later are asked too. A suspended worker is woken, so that it can save.
  void AskToStop();
  // Ends the workers' waits for their peers and the coordinator. They then offer their states.
  void OrderToGiveUp();
  absl::Status DiscardSnapshot() const;

  // Gives the processes that have ended since the last call.
  std::vector<WorkerExit> Reap();
  // Gives what the workers have sent since the last call, even those that have been reaped. The
  // reasons for exits are left out, and go into what Reap gives.
  absl::StatusOr<Messages> Receive();
  void Reply(const Member& member, const LauncherReply& reply);

  std::vector<Member> Running() const;
  std::vector<Member> Suspended() const;
  bool any_running() const { return !Running().empty(); }
  // Whether a worker that has sent its exit reason still runs.
  bool any_closing() const;
  // Whether the activity of any running worker satisfies `holds`.
  bool Any(absl::FunctionRef<bool(const Activity&)> holds) const;

  int64_t StepOf(const Member& member) const {
    return activities_.at({member.id, member.incarnation}).step();
  }
  // Gives Activity::Describe, or nothing if the process is unknown.
  Strings LastActivity(const Member& member) const;

 private:
  // A local rank, with its latest process.
  struct LocalWorker {
    Fd log;
    std::vector<int> cores;  // Empty if it may use any.
    int64_t log_start = 0;   // Where the latest process's lines begin.
    Member member;
    std::optional<Child> process;
    std::optional<WorkerChannel> channel;
    std::optional<ExitReason> exit_reason;
    std::optional<FatalReason> fatal_reason;
  };

  LocalWorker* Find(const Member& member);
  void ReceiveFrom(LocalWorker& worker);
  WorkerExit Explain(const LocalWorker& worker, const Child::End& end) const;
  void SampleOutOfMemoryKills();

  WorkerConfig config_;
  std::string label_;  // For the workers' command lines.
  std::string memory_advice_;
  Fd snapshot_;  // Empty until a worker that trains reserves it.
  Messages received_;
  absl::Status receive_error_;
  std::vector<LocalWorker> workers_;
  std::map<std::pair<WorkerId, int>, Activity> activities_;  // By id and incarnation.
  bool stopping_ = false;
  // The system's count of kills for lack of memory: a few seconds ago, and at the latest sample.
  int64_t earlier_memory_kills_ = 0;
  int64_t memory_kills_ = 0;
  absl::Time next_sample_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SUPERVISOR_WORKER_POOL_H_
