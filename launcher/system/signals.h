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

// It makes only system calls.
sigset_t StopSignals();

std::string SignalName(int signal);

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

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_SIGNALS_H_
