// The signals that ask a job to stop.

#ifndef LOCKSTEP_LAUNCHER_SYSTEM_SIGNALS_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_SIGNALS_H_

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/base/file.h"

namespace lockstep {

// Returns the stop signals. It is safe to call between fork and exec.
sigset_t StopSignals();

std::string SignalName(int signal);

// In a Child, returns the name of a pending stop signal, if there is one.
std::optional<std::string> PendingStopSignal();

// Makes a stop signal end this process with `status`, until a SignalWatch is created. It also
// makes SIGXCPU come in time for a save, in this process and its children.
void ExitOnStopSignals(int status);

// Lets the launcher wait for stop signals and for its children to end. Create it before any other
// thread, so that all threads inherit the blocked signals.
class SignalWatch {
 public:
  static absl::StatusOr<SignalWatch> Create();

  // Waits until a child ends, a stop signal arrives or the timeout passes. Returns the stop
  // signals.
  std::vector<int> Wait(absl::Duration timeout);

  // Ends a Wait in the process `pid`. Any thread or child may call it.
  static void Wake(pid_t pid);

 private:
  Fd signals_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_SIGNALS_H_
