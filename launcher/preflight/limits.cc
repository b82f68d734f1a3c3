#include "launcher/preflight/limits.h"

#include <sys/resource.h>
#include <sys/statvfs.h>

#include "absl/strings/str_cat.h"
#include "core/base/resources.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

rlim_t SoftLimit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

std::string BytesOrUnlimited(rlim_t bytes) {
  return bytes == RLIM_INFINITY ? "unlimited" : FormatBytes(bytes);
}

}  // namespace

std::vector<Limit> FindLimits(int ranks) {
  std::vector<Limit> limits;
  const auto add = [&](const char* name, const std::string& value, bool bites,
                       const std::string& advice) {
    limits.push_back({name, value, bites ? advice : ""});
  };
  const int cores = AvailableCores();
  add("cores", absl::StrCat(cores), cores < ranks,
      absl::StrCat("the affinity mask and the cgroup allow fewer cores than ",
                   Plural(ranks, "rank"), ", which will take turns"));
  add("memory", FormatBytes(AvailableMemory()), false, "");
  const rlim_t files = SoftLimit(RLIMIT_NOFILE);
  add("open files", files == RLIM_INFINITY ? "unlimited" : absl::StrCat(files),
      files < 4 * static_cast<rlim_t>(ranks) + 128,
      "each rank needs sockets to all others; raise `ulimit -n`");
  const rlim_t file_size = SoftLimit(RLIMIT_FSIZE);
  add("file size", BytesOrUnlimited(file_size), file_size != RLIM_INFINITY,
      "it limits checkpoints and shared memory; raise `ulimit -f`");
  const rlim_t addresses = SoftLimit(RLIMIT_AS);
  add("address space", BytesOrUnlimited(addresses), addresses != RLIM_INFINITY,
      "threads and GPU drivers reserve far more than they use; raise `ulimit -v`");
  const rlim_t locked = SoftLimit(RLIMIT_MEMLOCK);
  add("locked memory", BytesOrUnlimited(locked), locked != RLIM_INFINITY,
      "only InfiniBand and RoCE need more; for those, set `ulimit -l unlimited`");
  if (struct statvfs shm{}; statvfs("/dev/shm", &shm) == 0) {
    const uint64_t room = shm.f_bavail * shm.f_frsize;
    add("/dev/shm", FormatBytes(room) + " free", room < (1 << 30),
        "Lockstep's own communicators do not use it, but NCCL and PyTorch's data loaders do; in "
        "Docker, pass --shm-size=1g");
  }
  return limits;
}

}  // namespace lockstep
