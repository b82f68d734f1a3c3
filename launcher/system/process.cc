#include "launcher/system/process.h"

#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/time/clock.h"
#include "core/base/pausable_timer.h"
#include "launcher/system/printable.h"
#include "launcher/system/signals.h"

namespace lockstep {
namespace {

// If OMP_PROC_BIND or a similar variable is set, OpenMP binds the process to one core as the
// library loads, and every worker would inherit that. SaveAffinity runs before any library's
// constructor.
std::array<cpu_set_t, 16> initial_affinity;
void SaveAffinity() { sched_getaffinity(0, sizeof(initial_affinity), initial_affinity.data()); }
[[gnu::used, gnu::section(".preinit_array")]] void (*const kSaveAffinity)() = SaveAffinity;

// Runs between fork and exec in a process with threads, so it may only make system calls.
void PrepareChild(pid_t parent, int log, const std::vector<int>& inherited) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  const sigset_t held = StopSignals();
  sigprocmask(SIG_SETMASK, &held, nullptr);
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  for (const int descriptor : inherited) fcntl(descriptor, F_SETFD, 0);
}

Child::End EndOf(int status) {
  if (WIFEXITED(status))
    return {0, absl::StrCat("exited with status ", WEXITSTATUS(status)), WEXITSTATUS(status)};
  return {WTERMSIG(status), "was killed by " + SignalName(WTERMSIG(status))};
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
  // These OpenMP settings are meant for a single process. For workers, cluster.threads decides.
  sched_setaffinity(0, sizeof(initial_affinity), initial_affinity.data());
  for (const char* name :
       {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "OMP_THREAD_LIMIT"}) {
    unsetenv(name);
  }
  // With its adaptive threshold, malloc would keep the large buffers of every group that a worker
  // has been in.
  mallopt(M_MMAP_THRESHOLD, 256 << 10);
  // An arena for each thread reserves 64 MiB, and could leave no room for the next thread's stack.
  if (rlimit bytes{}; getrlimit(RLIMIT_AS, &bytes) == 0 && bytes.rlim_cur != RLIM_INFINITY)
    mallopt(M_ARENA_MAX, 1);
  // Raise the limit on open files: the coordinator, and each rank of a job on several machines, has
  // a socket for every rank.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // The native resolver makes gRPC find the same addresses as every other program on this machine.
  setenv("GRPC_DNS_RESOLVER", "native", /*replace=*/0);
  absl::InitializeLog();
  EscapeStandardStreams();
  // Silence gRPC's log, whose messages about invalid requests or a port in use would not help
  // users.
  if (std::getenv("GRPC_VERBOSITY") == nullptr)
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
}

absl::Status CannotFork(std::string_view what) {
  return absl::UnavailableError(
      absl::StrCat(SystemError("cannot start ", what).message(),
                   "; raise the limit on processes (`ulimit -u`, or the cgroup's pids.max)"));
}

void DiscardStandardOutput() {
  dup2(Fd(open("/dev/null", O_WRONLY | O_CLOEXEC)).get(), STDOUT_FILENO);
}

absl::StatusOr<Child> Child::Start(const std::vector<std::string>& arguments, const Fd& log,
                                   const std::vector<int>& inherited) {
  // Run the program by its own path where possible, so that `ps` and `top` show its name.
  std::error_code ignored;
  std::string program = std::filesystem::read_symlink("/proc/self/exe", ignored);
  std::vector<char*> argv = {program.data()};
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return CannotFork("a worker");
  if (pid != 0) return Child(pid);
  PrepareChild(parent, log.get(), inherited);
  execv(program.c_str(), argv.data());
  execv("/proc/self/exe", argv.data());  // The file was replaced since the launcher started.
  _exit(kCannotRun);
}

absl::StatusOr<Child> Child::StartCommand(const std::vector<std::string>& command,
                                          const std::vector<int>& inherited) {
  std::vector<char*> argv(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) argv[i] = const_cast<char*>(command[i].c_str());

  LS_TRY_ASSIGN(Fd output, CreateMemoryFile("lockstep-output"));
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return CannotFork(command.front());
  if (pid != 0) return Child(pid, std::move(output));
  PrepareChild(parent, output.get(), inherited);
  execvp(argv.front(), argv.data());
  _exit(kCannotRun);
}

Child::~Child() {
  if (pid_ == 0) return;
  Signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Child::ShowOutput() {
  std::array<char, 4096> text{};
  for (ssize_t count = 0; (count = pread(output_.get(), text.data(), text.size(), shown_)) > 0;) {
    std::cerr.write(text.data(), count);
    shown_ += count;
  }
}

void Child::Signal(int signal) const {
  if (pid_ != 0) kill(pid_, signal);
}

bool Child::IsSuspended() const {
  siginfo_t info{};
  return pid_ != 0 && waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
         info.si_pid == pid_;
}

std::optional<Child::End> Child::Reap() {
  int status = 0;
  if (pid_ == 0 || waitpid(pid_, &status, WNOHANG) != pid_) return std::nullopt;
  pid_ = 0;
  return EndOf(status);
}

absl::StatusOr<std::string> AskForkedProcess(const std::function<std::string()>& answer,
                                             absl::Duration timeout) {
  LS_TRY_ASSIGN(const Fd file, CreateMemoryFile("lockstep-answer"));
  signal(SIGCHLD, SIG_DFL);
  const pid_t pid = fork();
  if (pid < 0) return CannotFork("a process");
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    _exit(WriteAll(file, answer()).ok() ? 0 : 1);
  }
  int status = 0;
  for (PausableTimer timer; waitpid(pid, &status, WNOHANG) == 0;) {
    if (timer.Elapsed() > timeout) {
      kill(pid, SIGKILL);  // The process is not reaped, since it may be stuck in a driver for ever.
      return absl::UnavailableError("no answer came in " + absl::FormatDuration(timeout));
    }
    absl::SleepFor(absl::Milliseconds(1));
  }
  if (status != 0) return absl::UnavailableError("the process " + EndOf(status).how);
  LS_TRY_ASSIGN(const auto text, Mapping::Create(file, Mapping::Access::kRead));
  return std::string(text->bytes());
}

std::string HostName() {
  if (const char* given = std::getenv("LOCKSTEP_HOST_NAME"); given != nullptr && *given != '\0')
    return given;
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

}  // namespace lockstep
