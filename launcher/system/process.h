// This process and its children.

#ifndef LOCKSTEP_LAUNCHER_SYSTEM_PROCESS_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_PROCESS_H_

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/base/file.h"

namespace lockstep {

// Puts right what the process inherited from its surroundings. Call it first in main.
void PrepareProcess();

void DiscardStandardOutput();

// A copy of this program. It dies with the thread that started it, even if that is killed. Signals
// that ask it to stop only become pending; see PendingStopSignal.
class Child {
 public:
  struct End {
    int signal;       // 0 if it exited.
    std::string how;  // "was killed by SIGKILL"
    int status = 0;   // If it exited.
  };

  // Its output and errors go to `log`. It keeps the `inherited` descriptors, by number.
  static absl::StatusOr<Child> Start(const std::vector<std::string>& arguments, const Fd& log,
                                     const std::vector<int>& inherited);

  Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
  // Kills the process, if it still runs, and waits for it.
  ~Child();

  pid_t pid() const { return pid_; }  // 0 once it is reaped.
  void Signal(int signal) const;

  bool IsSuspended() const;
  // Empty unless the process has just ended.
  std::optional<End> Reap();

 private:
  explicit Child(pid_t pid) : pid_(pid) {}
  pid_t pid_;
};

// Gives what `answer` returns in a forked copy of this process, which must have no other threads.
// UNAVAILABLE if that crashes or is too slow.
absl::StatusOr<std::string> AskForkedProcess(const std::function<std::string()>& answer,
                                             absl::Duration timeout);

// LOCKSTEP_HOST_NAME, or else the system's.
std::string HostName();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_PROCESS_H_
