#include "launcher/system/signals.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "launcher/system/output_relay.h"

namespace lockstep {
namespace {

// Every signal by which a user, a scheduler, a limit or a power failure ends a job, and that can be
// caught. SIGHUP is also one, unless it is ignored, as under nohup. SIGQUIT asks for a core dump.
constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM, SIGPWR};

constexpr rlim_t kMostProcessorSecondsToSave = 600;

volatile std::sig_atomic_t early_stop_status = 0;

void StopEarly(int) {
  constexpr std::string_view kMessage = "lockstep: stopped by a signal before training began\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  FinishRelay(STDERR_FILENO);
  _exit(early_stop_status);
}

// The kernel sends SIGXCPU at the soft limit on processor time, and SIGKILL at the hard one.
// `ulimit -t` makes them equal, which would leave no time to save.
void AskForWarningOfProcessorLimit() {
  rlimit seconds{};
  getrlimit(RLIMIT_CPU, &seconds);
  if (seconds.rlim_max == RLIM_INFINITY || seconds.rlim_cur < seconds.rlim_max) return;
  if (seconds.rlim_max < 2) return;
  seconds.rlim_cur -= std::clamp<rlim_t>(seconds.rlim_max / 10, 1, kMostProcessorSecondsToSave);
  setrlimit(RLIMIT_CPU, &seconds);
}

}  // namespace

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : kStopSignals) sigaddset(&signals, signal);
  struct sigaction hang_up{};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);
  return signals;
}

std::string SignalName(int signal) {
  const std::map<int, std::string> names = {
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"},
      {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"},
      {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}, {SIGALRM, "SIGALRM"},
      {SIGPWR, "SIGPWR"}};
  if (names.contains(signal)) return names.at(signal);
  return absl::StrCat("signal ", signal, " (", strsignal(signal), ")");
}

std::optional<std::string> PendingStopSignal() {
  sigset_t pending;
  sigpending(&pending);
  for (const int signal : kStopSignals) {
    if (sigismember(&pending, signal) == 1) return SignalName(signal);
  }
  if (sigismember(&pending, SIGHUP) == 1) return SignalName(SIGHUP);
  return std::nullopt;
}

void ExitOnStopSignals(int status) {
  early_stop_status = status;
  const sigset_t signals = StopSignals();
  for (int number = 1; number < SIGRTMIN; ++number) {
    if (sigismember(&signals, number) == 1) signal(number, StopEarly);
  }
  AskForWarningOfProcessorLimit();
}

absl::StatusOr<SignalWatch> SignalWatch::Create() {
  // If SIGCHLD were inherited as ignored, children could not be waited for.
  signal(SIGCHLD, SIG_DFL);
  sigset_t watched = StopSignals();
  sigaddset(&watched, SIGCHLD);
  pthread_sigmask(SIG_BLOCK, &watched, nullptr);

  SignalWatch watch;
  watch.signals_ = Fd(signalfd(-1, &watched, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!watch.signals_.valid()) return SystemError("cannot watch for signals");
  return watch;
}

std::vector<int> SignalWatch::Wait(absl::Duration timeout) {
  pollfd watched = {signals_.get(), POLLIN};
  poll(&watched, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout)));
  std::vector<int> signals;
  for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof(info)) == sizeof(info);) {
    if (info.ssi_signo != SIGCHLD) signals.push_back(static_cast<int>(info.ssi_signo));
  }
  return signals;
}

void SignalWatch::Wake(pid_t pid) { kill(pid, SIGCHLD); }

}  // namespace lockstep
