#include "launcher/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>

#include "absl/log/initialize.h"

namespace lockstep {
namespace {

// With OMP_PROC_BIND or its like set, OpenMP binds the process to one core as the library loads,
// and every worker would inherit that. This runs before any library's constructor.
std::array<cpu_set_t, 16> initial_affinity;
void SaveAffinity() { sched_getaffinity(0, sizeof(initial_affinity), initial_affinity.data()); }
[[gnu::used, gnu::section(".preinit_array")]] void (*const kSaveAffinity)() = SaveAffinity;

std::string SignalName(int signal) {
  const std::map<int, std::string> names = {
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"},
      {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"}};
  if (names.contains(signal)) return names.at(signal);
  return absl::StrCat("signal ", signal, " (", strsignal(signal), ")");
}

std::string_view LikelyCause(int signal) {
  if (signal == SIGKILL) return " (by someone, or by the system for lack of memory)";
  if (signal == SIGBUS) return " (was a data file shortened while in use?)";
  return "";
}

// Runs between fork and exec in a process with threads, so it may only make system calls.
[[noreturn]] void BecomeWorker(pid_t parent, const char* program, char* const* argv, int log,
                               const std::vector<int>& inherited) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  signal(SIGINT, SIG_IGN);
  signal(SIGHUP, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  for (const int descriptor : inherited) fcntl(descriptor, F_SETFD, 0);
  execv(program, argv);
  execv("/proc/self/exe", argv);  // The file was replaced since the launcher started.
  _exit(127);
}

}  // namespace

void PrepareProcess() {
  // A file that we open must not be taken for a standard stream that the caller closed.
  for (int descriptor = 0; descriptor <= STDERR_FILENO; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  // A closed pipe or a file-size limit becomes an error from write, not a silent death.
  signal(SIGPIPE, SIG_IGN);
  signal(SIGXFSZ, SIG_IGN);
  // These are meant for one process; cluster.threads decides for the workers.
  sched_setaffinity(0, sizeof(initial_affinity), initial_affinity.data());
  for (const char* name :
       {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "OMP_THREAD_LIMIT"}) {
    unsetenv(name);
  }
  absl::InitializeLog();
}

absl::StatusOr<Child> Child::Start(const std::vector<std::string>& arguments, const Fd& log,
                                   const std::vector<int>& inherited) {
  // By its own path where possible, so that `ps` and `top` show the program's name.
  std::error_code ignored;
  std::string program = std::filesystem::read_symlink("/proc/self/exe", ignored);
  std::vector<char*> argv = {program.data()};
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return SystemError("cannot start a worker");
  if (pid == 0) BecomeWorker(parent, program.c_str(), argv.data(), log.get(), inherited);
  return Child(pid);
}

Child::~Child() {
  if (!running()) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::optional<std::string> Child::Reap() {
  int status = 0;
  if (!running() || waitpid(pid_, &status, WNOHANG) != pid_) return std::nullopt;
  pid_ = 0;
  if (WIFEXITED(status)) return absl::StrCat("exited with status ", WEXITSTATUS(status));
  return absl::StrCat("was killed by ", SignalName(WTERMSIG(status)),
                      LikelyCause(WTERMSIG(status)));
}

absl::StatusOr<SignalWatch> SignalWatch::Create() {
  signal(SIGCHLD, SIG_DFL);  // If it were inherited as ignored, children could not be waited for.
  sigset_t watched;
  sigemptyset(&watched);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM}) sigaddset(&watched, signal);
  struct sigaction hang_up{};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) sigaddset(&watched, SIGHUP);  // Respects nohup.
  pthread_sigmask(SIG_BLOCK, &watched, nullptr);

  SignalWatch watch;
  watch.signals_ = Fd(signalfd(-1, &watched, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!watch.signals_.valid()) return SystemError("cannot watch for signals");
  return watch;
}

std::optional<std::string> SignalWatch::Wait(absl::Duration timeout) {
  pollfd watched = {signals_.get(), POLLIN};
  poll(&watched, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout)));
  for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof(info)) == sizeof(info);) {
    if (info.ssi_signo != SIGCHLD) return SignalName(static_cast<int>(info.ssi_signo));
  }
  return std::nullopt;
}

std::string HostName() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

}  // namespace lockstep
