#include "launcher/cluster/stand_in.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "core/base/status.h"

namespace lockstep {
namespace {

// All signals must be blocked.
[[noreturn]] void StandInFor(pid_t child, const sigset_t& all) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (const int number = sigwaitinfo(&all, nullptr); number > 0 && number != SIGCHLD)
      kill(child, number);
  }
  _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

}  // namespace

absl::Status LeaveStandIn() {
  signal(SIGCHLD, SIG_DFL);  // If it were ignored, the child's status would be lost.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  const pid_t stand_in = getpid();
  const pid_t child = fork();
  if (child > 0) StandInFor(child, all);
  const absl::Status status = child < 0 ? SystemError("cannot start a process") : absl::OkStatus();
  if (child == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != stand_in) _exit(1);
  }
  sigprocmask(SIG_SETMASK, &before, nullptr);
  return status;
}

}  // namespace lockstep
