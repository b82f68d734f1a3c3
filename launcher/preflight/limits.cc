#include "launcher/preflight/limits.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/base/resources.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

// What a process takes beyond what is counted: descriptors for the run folder and gRPC, threads
// such as the saver and those that gRPC adds under load, and memory for the link check and the
// heap.
constexpr uint64_t kOtherFiles = 48;
constexpr uint64_t kFilesPerRank = 4;
constexpr uint64_t kOtherThreads = 10;
constexpr uint64_t kOtherBytes = 48 << 20;
constexpr uint64_t kBytesPerPeer = 4 << 20;

rlim_t SoftLimit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

std::string BytesOrUnlimited(rlim_t bytes) {
  return bytes == RLIM_INFINITY ? "unlimited" : FormatBytes(bytes);
}

uint64_t CountOpenFiles() {
  std::error_code ignored;
  return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd", ignored));
}

// Counts threads too, as the limit on processes does.
uint64_t CountTasksOfUser() {
  uint64_t count = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    struct stat tasks{};
    if (absl::ascii_isdigit(entry.path().filename().string().front()) &&
        stat((entry.path() / "task").c_str(), &tasks) == 0 && tasks.st_uid == getuid()) {
      count += std::max<nlink_t>(tasks.st_nlink, 2) - 2;  // Each thread is a folder in it.
    }
  }
  return count;
}

// gRPC's pool has a thread for each of the machine's cores, within these bounds.
uint64_t ThreadsOfProcess(int threads) {
  return std::clamp(std::thread::hardware_concurrency(), 4U, 16U) + kOtherThreads + threads;
}

uint64_t StackBytes() {
  pthread_attr_t attributes;
  size_t bytes = 0;
  pthread_getattr_default_np(&attributes);
  pthread_attr_getstacksize(&attributes, &bytes);
  pthread_attr_destroy(&attributes);
  return bytes;
}

// A `ulimit` flag counts in multiples of `unit`.
absl::Status CheckLimit(int resource, std::string_view name, char flag, uint64_t needed,
                        uint64_t unit = 1) {
  const rlim_t limit = SoftLimit(resource);
  if (needed <= limit) return absl::OkStatus();
  const auto format = [&](uint64_t amount) {
    return unit > 1 ? FormatBytes(amount) : FormatCount(static_cast<int64_t>(amount));
  };
  // The advice leaves room, since what is in use varies and a later check may know of more.
  return Invalid("the limit on ", name, " is ", format(limit), ", but the job needs ",
                 format(needed), "; raise it, as with `ulimit -", std::string(1, flag), " ",
                 std::max<uint64_t>(2 * needed / unit, 1024), "`");
}

// A worker has the libraries and the data that this process has mapped.
absl::Status CheckMappings(const Demand& demand) {
  uint64_t all_pages = 0;
  uint64_t data_pages = 0;
  uint64_t other = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> other >> other >> other >> other >> data_pages;
  const uint64_t page = getpagesize();
  const uint64_t to_start = ThreadsOfProcess(demand.threads) * StackBytes() + kOtherBytes;
  LS_TRY(CheckLimit(RLIMIT_AS, "address space", 'v',
                    all_pages * page + to_start + demand.workers * kBytesPerPeer + demand.bytes,
                    1024));
  // Shared memory does not count here, so how much of the model does is left to its allocation.
  return CheckLimit(RLIMIT_DATA, "private memory", 'd', data_pages * page + to_start, 1024);
}

absl::Status CheckTasks(const Demand& demand) {
  const uint64_t needed = ThreadsOfProcess(0) + demand.workers * ThreadsOfProcess(demand.threads);
  if (const std::optional<int64_t> spare = SpareTasks(SystemRoot());
      spare && std::cmp_less(*spare, needed)) {
    return Invalid("the cgroup allows ", FormatCount(*spare),
                   " more processes and threads, but the job needs ", needed,
                   "; raise its pids.max (Docker's --pids-limit, systemd's TasksMax)");
  }
  if (getuid() == 0) return absl::OkStatus();  // The limit does not bind root.
  return CheckLimit(RLIMIT_NPROC, "this user's processes and threads", 'u',
                    CountTasksOfUser() + needed);
}

}  // namespace

absl::Status CheckOpenFiles(int ranks_in_job) {
  return CheckLimit(RLIMIT_NOFILE, "open files", 'n',
                    CountOpenFiles() + kOtherFiles + kFilesPerRank * ranks_in_job);
}

absl::Status CheckLimits(const Demand& demand) {
  LS_TRY(CheckOpenFiles(demand.workers));
  LS_TRY(CheckMappings(demand));
  LS_TRY(CheckLimit(RLIMIT_FSIZE, "a file's size, which counts for the snapshot too,", 'f',
                    demand.snapshot_bytes, 1024));
  return CheckTasks(demand);
}

std::optional<uint64_t> FreeDiskSpace(const std::string& folder) {
  struct statvfs disk{};
  if (statvfs(folder.c_str(), &disk) != 0 || disk.f_blocks == 0) return std::nullopt;
  return disk.f_bavail * disk.f_frsize;
}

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
  if (const std::optional<uint64_t> room = FreeDiskSpace("/dev/shm")) {
    add("/dev/shm", FormatBytes(*room) + " free", *room < (1 << 30),
        "Lockstep's own communicators do not use it, but NCCL and PyTorch's data loaders do; in "
        "Docker, pass --shm-size=1g");
  }
  return limits;
}

}  // namespace lockstep
