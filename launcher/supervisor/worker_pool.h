#ifndef LOCKSTEP_LAUNCHER_SUPERVISOR_WORKER_POOL_H_
#define LOCKSTEP_LAUNCHER_SUPERVISOR_WORKER_POOL_H_

#include <map>
#include <optional>
#include <vector>

#include "launcher/protocol/activity.h"
#include "launcher/protocol/channel.h"
#include "launcher/supervisor/supervisor.h"

namespace lockstep {

// The worker processes on this machine, one at a time in each slot. They are killed when it goes.
class WorkerPool {
 public:
  static absl::StatusOr<WorkerPool> Create(const WorkerSpec& spec, const Access& access);

  absl::Status Start(const Member& member);
  // Here and below, another machine's worker is ignored. Nothing more is heard from this one.
  void Kill(const Member& member);
  // Those that start later are asked too.
  void AskToStop();

  // The processes that have ended since the last call.
  std::vector<WorkerExit> Reap();
  // What the workers have said since the last call, those that Reap has found included.
  std::vector<std::pair<Member, ChannelMessage>> Listen();
  void Answer(const Member& member, std::optional<Range> writers);

  std::vector<Member> Running() const;
  std::vector<Member> Suspended() const;
  bool any_running() const { return !Running().empty(); }
  bool any_closing() const;  // It has said goodbye, and still runs.
  bool any_computing() const;

  // Empty if the process is unknown.
  Strings LastActivity(const Member& member) const;

 private:
  struct Slot {
    Fd log;
    std::vector<int> cores;  // Empty: any.
    int64_t log_start = 0;   // Where the present process's lines begin.
    Member member;
    std::optional<Child> process;
    std::optional<WorkerChannel> line;
    std::optional<ExitReason> exit_reason;
  };

  Slot* Find(const Member& member);
  void Read(Slot& slot);
  WorkerExit Explain(const Slot& slot, const Child::End& end) const;
  void SampleOutOfMemoryKills();

  WorkerOptions options_;
  Fd job_;
  Fd access_;
  std::vector<std::pair<Member, ChannelMessage>> heard_;
  std::vector<Slot> slots_;
  std::map<std::pair<WorkerId, int>, Activity> activities_;  // By incarnation too.
  bool stopping_ = false;
  // The count a few seconds ago, and the latest.
  int64_t earlier_memory_kills_ = 0;
  int64_t memory_kills_ = 0;
  absl::Time next_sample_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SUPERVISOR_WORKER_POOL_H_
