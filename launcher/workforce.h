#ifndef LOCKSTEP_LAUNCHER_WORKFORCE_H_
#define LOCKSTEP_LAUNCHER_WORKFORCE_H_

#include <map>
#include <optional>
#include <vector>

#include "launcher/supervisor.h"
#include "launcher/worker/activity.h"

namespace lockstep {

// The worker processes on this machine, one at a time in each slot. They are killed when it goes.
class Workforce {
 public:
  struct Exit {
    Member member;
    std::string how;  // "was killed by SIGKILL"
    bool would_repeat;
  };

  static absl::StatusOr<Workforce> Create(const Launch& launch, const std::string& coordinator);

  absl::Status Start(const Member& member);
  void Kill(const Member& member) const;
  // Those that start later are asked too.
  void AskToStop();

  // The processes that have ended since the last call.
  std::vector<Exit> Reap();
  std::vector<Member> Suspended() const;
  bool any_running() const;
  // Empty if the process is unknown.
  Strings LastActivity(const Member& member) const;

 private:
  struct Slot {
    Fd log;
    int64_t log_start = 0;  // Where the present process's lines begin.
    Member member;
    std::optional<Child> process;
  };

  Exit Explain(const Slot& slot, const Child::End& end) const;
  void SampleOutOfMemoryKills();

  WorkerOptions options_;
  Fd job_;
  std::vector<Slot> slots_;
  std::map<std::pair<int, int>, Activity> activities_;  // By slot and incarnation.
  bool stopping_ = false;
  // The count a few seconds ago, and the latest.
  int64_t earlier_memory_kills_ = 0;
  int64_t memory_kills_ = 0;
  absl::Time next_sample_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKFORCE_H_
