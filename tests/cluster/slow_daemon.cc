// A library for LD_PRELOAD that does to Open MPI's daemons what a busy machine does now and then:
// their main thread loses its core just as it has handed a reply to PMIx's thread.
//
// It then empties the file that SLOW_DAEMON_MARK names. A daemon may outlive mpirun, so it must
// create nothing in a folder that the test is removing.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <string_view>

// libevent's, by which one thread wakes another.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] void event_active(void* event, int flags, int16_t calls) {
  reinterpret_cast<decltype(&event_active)>(dlsym(RTLD_NEXT, "event_active"))(event, flags, calls);
  Dl_info caller{};
  if (std::string_view(program_invocation_short_name) != "prted" ||
      syscall(SYS_gettid) != getpid() || dladdr(__builtin_return_address(0), &caller) == 0 ||
      std::string_view(caller.dli_fname).find("libpmix") == std::string_view::npos)
    return;
  close(open(std::getenv("SLOW_DAEMON_MARK"), O_WRONLY | O_TRUNC));
  usleep(30'000);
}
