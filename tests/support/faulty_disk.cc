// A library for LD_PRELOAD that makes the disk fail under the real program.
//
//   While the file "disk-is-full" exists, writes into the run folder fail with ENOSPC.
//   With KILL_AT_CALL=N, the process group is killed in the Nth call that changes a saved file.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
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
    errno = ENOSPC;
    return -1;
  }
  if (IsFatal(path)) {
    syscall(SYS_write, descriptor, data, bytes / 2);
    kill(0, SIGKILL);
  }
  return syscall(SYS_write, descriptor, data, bytes);
}

int fsync(int descriptor) { return Intercept("fsync", PathOf(descriptor), descriptor); }
int mkdir(const char* path, mode_t mode) noexcept { return Intercept("mkdir", path, path, mode); }
int rename(const char* from, const char* to) noexcept {
  return Intercept("rename", from, from, to);
}
int unlinkat(int folder, const char* name, int flags) noexcept {
  return Intercept("unlinkat", PathOf(folder) + name, folder, name, flags);
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
