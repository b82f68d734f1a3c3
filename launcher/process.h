// Child processes and signals.

#ifndef LOCKSTEP_LAUNCHER_PROCESS_H_
#define LOCKSTEP_LAUNCHER_PROCESS_H_

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/base/file.h"

namespace lockstep {

// Puts right what the process inherited from its surroundings. Call it first in main.
void PrepareProcess();

// A copy of this program. It dies with the thread that started it, even if that is killed, and
// leaves Ctrl-C and hang-ups to it.
class Child {
 public:
  // Its output and errors go to `log`. It keeps the `inherited` descriptors, by number.
  static absl::StatusOr<Child> Start(const std::vector<std::string>& arguments, const Fd& log,
                                     const std::vector<int>& inherited);

  Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
  // Kills the process, if it still runs, and waits for it.
  ~Child();

  bool running() const { return pid_ != 0; }

  // If the process has just ended, says how: "was killed by SIGKILL".
  std::optional<std::string> Reap();

 private:
  explicit Child(pid_t pid) : pid_(pid) {}
  pid_t pid_;
};

// Turns the signals that ask the launcher to stop, and the ends of its children, into something to
// wait for. Create it before any thread, so that all of them leave these signals to it.
class SignalWatch {
 public:
  static absl::StatusOr<SignalWatch> Create();

  // Returns early if a child ends, or with a signal's name if one asks to stop.
  std::optional<std::string> Wait(absl::Duration timeout);

 private:
  Fd signals_;
};

std::string HostName();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROCESS_H_
