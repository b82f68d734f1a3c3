// Child processes and signals.

#ifndef LOCKSTEP_LAUNCHER_PROCESS_H_
#define LOCKSTEP_LAUNCHER_PROCESS_H_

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

std::string SignalName(int signal);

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

// In a Child: the name of a signal that has asked it to stop, if any has.
std::optional<std::string> PendingStopSignal();

// Until a SignalWatch is made, a signal that asks to stop ends this process with `status`.
void ExitOnStopSignals(int status);

// Turns the signals that ask the launcher to stop, and the ends of its children, into something to
// wait for. Create it before any thread, so that all of them leave these signals to it.
class SignalWatch {
 public:
  static absl::StatusOr<SignalWatch> Create();

  // Returns early if a child ends or a signal asks to stop, and gives all such signals.
  std::vector<int> Wait(absl::Duration timeout);

  // Ends a Wait in that process, from any thread or child.
  static void Wake(pid_t pid);

 private:
  Fd signals_;
};

// LOCKSTEP_HOST_NAME, or else the system's.
std::string HostName();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROCESS_H_
