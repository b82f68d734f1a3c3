#include "launcher/system/output_relay.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "core/base/file.h"
#include "core/base/text.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

constexpr size_t kBacklogBytes = 4 << 20;
// A write that blocks although poll found room, as on a terminal, is interrupted this often.
constexpr useconds_t kLongestWriteMicroseconds = 10'000;
// At the end, how long a reader may take nothing, and how long it is waited for in all.
constexpr int kLongestPauseMilliseconds = 1000;
constexpr std::chrono::seconds kLongestFinish(10);

struct Relay {
  pid_t pid = 0;
  int socket = -1;
  int original = -1;
};
// By stream. Standard output has none of its own if it is the same file as standard error.
std::array<Relay, STDERR_FILENO + 1> relays;
bool output_shares_relay = false;

// A relay may outlive the job, and must then keep no file, lock or folder in use.
void CloseAllBut(int first, int second) {
  std::vector<int> open;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored))
    open.push_back(std::stoi(entry.path().filename()));
  for (const int descriptor : open) {
    if (descriptor != first && descriptor != second) close(descriptor);
  }
  std::filesystem::current_path("/", ignored);
}

// Schedulers and terminals signal whole process groups, and the job's last words come after that.
void HeedOnlyAlarms() {
  struct sigaction interrupt{};
  interrupt.sa_handler = [](int) {};
  sigaction(SIGALRM, &interrupt, nullptr);
  sigset_t others;
  sigfillset(&others);
  sigdelset(&others, SIGALRM);
  sigprocmask(SIG_SETMASK, &others, nullptr);
}

// O_NONBLOCK would do without the alarm, but it would also reach the shell and all others who share
// the stream.
ssize_t WriteBriefly(int stream, std::string_view bytes) {
  ualarm(kLongestWriteMicroseconds, kLongestWriteMicroseconds);
  const ssize_t written = write(stream, bytes.data(), bytes.size());
  ualarm(0, 0);
  return written;
}

// Copies from `socket` to `stream` until both are done. After the input has ended, it sends a byte
// back for each write, to show that the reader is alive. Returns the last errno that lost output.
int CopyOutput(int socket, int stream) {
  Backlog backlog(kBacklogBytes);
  int error = 0;
  for (bool has_input = true; has_input || !backlog.empty();) {
    std::array<pollfd, 2> watched = {
        {{has_input ? socket : -1, POLLIN}, {backlog.empty() ? -1 : stream, POLLOUT}}};
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched[0].revents != 0) {
      std::array<char, PIPE_BUF> bytes;
      const ssize_t count = TEMP_FAILURE_RETRY(read(socket, bytes.data(), bytes.size()));
      has_input = count > 0;
      if (has_input) backlog.Add({bytes.data(), static_cast<size_t>(count)});
    }
    if (watched[1].revents == 0) continue;
    const std::string_view next = backlog.Next();
    const ssize_t written = WriteBriefly(stream, next);
    if (written < 0 && (errno == EINTR || errno == EAGAIN)) continue;
    if (written < 0) error = errno;
    backlog.MarkWritten(written < 0 ? next.size() : written);
    if (!has_input) send(socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
  return error;
}

bool CanBlock(int stream) {
  struct stat file{};
  fstat(stream, &file);
  return S_ISFIFO(file.st_mode) || S_ISSOCK(file.st_mode) || isatty(stream) != 0;
}

bool AreSameFile(int first, int second) {
  struct stat a{};
  struct stat b{};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

absl::Status StartRelay(int stream) {
  // Unlike a pipe, a socket can be ended while forked processes still have it open.
  std::array<int, 2> ends{};
  const int original = fcntl(stream, F_DUPFD_CLOEXEC, 0);
  if (original < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return SystemError("cannot open a socket");
  const Fd theirs(ends[1]);
  signal(SIGCHLD, SIG_DFL);  // If it were inherited as ignored, the relay's status would be lost.
  // The relay must not die of a signal that comes before it has blocked them itself.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  const pid_t pid = fork();
  if (pid == 0) {
    HeedOnlyAlarms();
    prctl(PR_SET_NAME, "lockstep-output");
    CloseAllBut(theirs.get(), stream);
    _exit(CopyOutput(theirs.get(), stream));
  }
  sigprocmask(SIG_SETMASK, &before, nullptr);
  if (pid < 0) return CannotFork("a process");
  relays.at(stream) = {pid, ends[0], original};
  dup2(ends[0], stream);
  return absl::OkStatus();
}

}  // namespace

absl::Status RelayStandardStreams() {
  // Lines go out at once, as they would to a terminal.
  setvbuf(stdout, nullptr, _IOLBF, 0);
  // One relay for both keeps their lines in order.
  output_shares_relay = CanBlock(STDERR_FILENO) && AreSameFile(STDOUT_FILENO, STDERR_FILENO);
  if (CanBlock(STDERR_FILENO)) LS_TRY(StartRelay(STDERR_FILENO));
  if (output_shares_relay) {
    dup2(STDERR_FILENO, STDOUT_FILENO);
    return absl::OkStatus();
  }
  return CanBlock(STDOUT_FILENO) ? StartRelay(STDOUT_FILENO) : absl::OkStatus();
}

bool FinishRelay(int stream) {
  Relay& relay = relays[output_shares_relay ? STDERR_FILENO : stream];
  const pid_t pid = std::exchange(relay.pid, 0);
  if (pid == 0) return true;
  shutdown(relay.socket, SHUT_WR);
  const auto deadline = std::chrono::steady_clock::now() + kLongestFinish;
  for (std::array<char, 256> signs_of_life; std::chrono::steady_clock::now() < deadline;) {
    pollfd watched = {relay.socket, POLLIN};
    if (TEMP_FAILURE_RETRY(poll(&watched, 1, kLongestPauseMilliseconds)) <= 0) break;
    if (read(relay.socket, signs_of_life.data(), signs_of_life.size()) > 0) continue;
    int status = 0;
    waitpid(pid, &status, 0);
    errno = WIFEXITED(status) ? WEXITSTATUS(status) : EPIPE;
    return status == 0;
  }
  return true;
}

int OriginalStandardError() {
  const int original = relays[STDERR_FILENO].original;
  return original >= 0 ? original : STDERR_FILENO;
}

void Backlog::Add(std::string_view bytes) {
  queue_.insert(queue_.end(), bytes.begin(), bytes.end());
  while (queue_.size() > capacity_) {
    // A progress bar's line ends where the next one's carriage return begins.
    const auto last = queue_.begin() + std::min<ptrdiff_t>(std::ssize(queue_), PIPE_BUF);
    auto end =
        std::find_if(queue_.begin() + 1, last, [](char c) { return c == '\n' || c == '\r'; });
    if (end != last && *end == '\n') ++end;
    queue_.erase(queue_.begin(), queue_.front() == '\n' ? queue_.begin() + 1 : end);
    ++dropped_lines_;
  }
}

std::string_view Backlog::Next() {
  if (!next_.empty() || empty()) return next_;
  if (dropped_lines_ > 0) {
    next_ = absl::StrCat(is_inside_line_ ? "\n" : "", "Note: dropped ",
                         Plural(std::exchange(dropped_lines_, 0), "line"),
                         " of output that nobody was reading\n");
  } else {
    next_.assign(queue_.begin(),
                 queue_.begin() + std::min<ptrdiff_t>(std::ssize(queue_), PIPE_BUF));
    if (const size_t end = next_.rfind('\n'); end != std::string::npos) next_.resize(end + 1);
    queue_.erase(queue_.begin(), queue_.begin() + std::ssize(next_));
  }
  is_inside_line_ = next_.back() != '\n';
  return next_;
}

}  // namespace lockstep
