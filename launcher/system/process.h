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

enum class ExitCode { kDone = 0, kFailed = 1, kBadInput = 2, kStopped = 75 };

// Resets inherited state, such as signal handlers, CPU affinity and limits. Call it first in main.
void PrepareProcess();

// Explains the errno of a failed fork.
absl::Status CannotFork(std::string_view what);

void DiscardStandardOutput();

// A child process. It is killed when the thread that started it ends, even by SIGKILL. Stop signals
// are blocked in the child, which polls for them with PendingStopSignal.
class Child {
 public:
  struct End {
    int signal;       // The signal that killed the process, or 0 if it exited.
    std::string how;  // "was killed by SIGKILL"
    int status = 0;   // The exit status, if the process exited.
  };

  // The status with which a child exits if its program cannot be run.
  static constexpr int kCannotRun = 127;

  // Runs this program. The child's output and errors go to `log`. The `inherited` descriptors keep
  // their numbers.
  static absl::StatusOr<Child> Start(const std::vector<std::string>& arguments, const Fd& log,
                                     const std::vector<int>& inherited);
  // Runs the program that `command` starts with, as a shell would find it. Its output and errors
  // are kept for ShowOutput.
  static absl::StatusOr<Child> StartCommand(const std::vector<std::string>& command,
                                            const std::vector<int>& inherited);

  Child(Child&& other) noexcept
      : pid_(std::exchange(other.pid_, 0)),
        output_(std::move(other.output_)),
        shown_(other.shown_) {}
  // Kills the process, if it still runs, and waits for it.
  ~Child();

  pid_t pid() const { return pid_; }  // Returns 0 once the process is reaped.
  void Signal(int signal) const;
  // Copies to std::cerr, which escapes it, what a command has written since the last call.
  void ShowOutput();

  bool IsSuspended() const;
  // Returns how the process ended, or nullopt if it still runs or is already reaped.
  std::optional<End> Reap();

 private:
  explicit Child(pid_t pid, Fd output = {}) : pid_(pid), output_(std::move(output)) {}
  pid_t pid_;
  Fd output_;
  off_t shown_ = 0;
};

// Calls `answer` in a forked copy of this process, and returns its result. This process must have
// no other threads. Returns UNAVAILABLE if the copy crashes or times out.
absl::StatusOr<std::string> AskForkedProcess(const std::function<std::string()>& answer,
                                             absl::Duration timeout);

// Returns LOCKSTEP_HOST_NAME if that is set, and otherwise the system's host name.
std::string HostName();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_PROCESS_H_
