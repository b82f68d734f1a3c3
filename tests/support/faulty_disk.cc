// A library for LD_PRELOAD that makes the disk fail under the real program.
//
//   While the file "disk-is-full" exists, writes into the run folder fail with ENOSPC, or
//   with the errno in DISK_ERROR.
//   With LOCKS=folders-are-local, a folder's lock always succeeds, as on another client of NFS.
//   With LOCKS=none, every lock fails with ENOLCK.
//   With HOLD=NAME, a draft of that name is not created until the file "go-on" exists, and the file
//   "is-held" shows that its writer waits.
//   With KILL_AT_CALL=N, the process group is killed in the Nth call that changes a saved file.
//   With STALE_AT_CALL=N, the launcher's Nth call that opens a file or makes a folder by a relative
//   path, or through a descriptor, fails with ESTALE. The file "was-stale" then holds that path.

#undef _FORTIFY_SOURCE  // It would define `open` inline.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <string>

namespace {

std::string PathOf(int descriptor) {
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  return readlink(link.c_str(), path.data(), path.size() - 1) > 0 ? path.data() : "";
}

bool Has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

// The launcher and its workers count together, by the length of a file.
bool IsFatal(const std::string& path) {
  const char* fatal_call = std::getenv("KILL_AT_CALL");
  if (fatal_call == nullptr || !(Has(path, "checkpoints") || Has(path, "safetensors")))
    return false;
  const int counter = open("calls", O_WRONLY | O_CREAT | O_APPEND, 0600);
  syscall(SYS_write, counter, ".", 1);
  const off_t calls = lseek(counter, 0, SEEK_CUR);
  close(counter);
  return calls == std::stol(fatal_call);
}

bool IsStale(const std::string& path) {
  // The variable is removed, so that workers do not inherit it.
  static std::atomic<int> calls_left = [] {
    const char* call = std::getenv("STALE_AT_CALL");
    const int number = call != nullptr ? std::stoi(call) : 0;
    unsetenv("STALE_AT_CALL");
    return number;
  }();
  const bool is_the_systems = path.starts_with('/') && !Has(path, "/fd/");
  if (is_the_systems || --calls_left != 0) return false;
  const int mark = creat("was-stale", 0600);
  syscall(SYS_write, mark, path.data(), path.size());
  close(mark);
  errno = ESTALE;
  return true;
}

void HoldIfAsked(const std::string& path) {
  const char* name = std::getenv("HOLD");
  if (name == nullptr || !Has(path, name) || !path.ends_with(".partial")) return;
  close(creat("is-held", 0600));
  while (access("go-on", F_OK) != 0) usleep(2000);
}

int OpenAt(int folder, const char* path, int flags, va_list rest) {
  const bool has_mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
  if (has_mode) HoldIfAsked(path);
  return IsStale(path) ? -1 : static_cast<int>(syscall(SYS_openat, folder, path, flags, mode));
}

bool LocksAre(const std::string& kind) {
  const char* locks = std::getenv("LOCKS");
  return locks != nullptr && locks == kind;
}

template <typename... Arguments>
int Intercept(const char* name, const std::string& path, Arguments... arguments) {
  if (IsFatal(path)) kill(0, SIGKILL);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t write(int descriptor, const void* data, size_t bytes) {
  const std::string path = PathOf(descriptor);
  if (Has(path, "/run/") && access("disk-is-full", F_OK) == 0) {
    const char* error = std::getenv("DISK_ERROR");
    errno = error != nullptr ? std::stoi(error) : ENOSPC;
    return -1;
  }
  if (IsFatal(path)) {
    syscall(SYS_write, descriptor, data, bytes / 2);
    kill(0, SIGKILL);
  }
  return syscall(SYS_write, descriptor, data, bytes);
}

int flock(int descriptor, int operation) noexcept {
  struct stat file{};
  if (LocksAre("folders-are-local") && fstat(descriptor, &file) == 0 && S_ISDIR(file.st_mode))
    return 0;
  if (!LocksAre("none")) return Intercept("flock", "", descriptor, operation);
  errno = ENOLCK;
  return -1;
}

int fsync(int descriptor) { return Intercept("fsync", PathOf(descriptor), descriptor); }
int mkdir(const char* path, mode_t mode) noexcept {
  return IsStale(path) ? -1 : Intercept("mkdir", path, path, mode);
}
int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int file = OpenAt(AT_FDCWD, path, flags, rest);
  va_end(rest);
  return file;
}
int openat(int folder, const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int file = OpenAt(folder, path, flags, rest);
  va_end(rest);
  return file;
}
int rename(const char* from, const char* to) noexcept {
  return Intercept("rename", from, from, to);
}
int unlinkat(int folder, const char* name, int flags) noexcept {
  return Intercept("unlinkat", PathOf(folder) + name, folder, name, flags);
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
