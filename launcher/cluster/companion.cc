#include "launcher/cluster/companion.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "core/base/pausable_timer.h"

namespace lockstep {
namespace {

constexpr absl::Duration kLeaveTimeout = absl::Seconds(5);

// Returns the next message, or an empty string if the other end has closed or the timeout passes.
std::string Receive(const Fd& socket, absl::Duration timeout) {
  pollfd watched = {socket.get(), POLLIN};
  const auto wait = [&](absl::Duration time) {
    return poll(&watched, 1, static_cast<int>(absl::ToInt64Milliseconds(time))) > 0;
  };
  if (!WaitPausably(timeout, wait)) return "";
  std::array<char, 4096> text{};
  const ssize_t bytes = recv(socket.get(), text.data(), text.size(), 0);
  return {text.data(), bytes > 0 ? static_cast<size_t>(bytes) : 0};
}

}  // namespace

Companion::Companion(const std::function<std::string()>& ask, const std::function<void()>& leave,
                     absl::Duration timeout) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
  socket_ = Fd(ends[0]);
  {
    const Fd far_end(ends[1]);
    const pid_t parent = getpid();
    // If SIGCHLD were ignored, the child's pid could be reused before it is killed.
    signal(SIGCHLD, SIG_DFL);
    pid_ = fork();
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) _exit(1);
      sigset_t all;
      sigfillset(&all);
      sigprocmask(SIG_SETMASK, &all, nullptr);  // Schedulers signal whole process groups.
      const std::string answer = ask();
      send(far_end.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
      Receive(far_end, absl::InfiniteDuration());
      leave();
      _exit(0);
    }
  }
  answer_ = Receive(socket_, timeout);
}

Companion::~Companion() {
  if (pid_ < 0) return;
  shutdown(socket_.get(), SHUT_WR);
  Receive(socket_, kLeaveTimeout);
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

}  // namespace lockstep
