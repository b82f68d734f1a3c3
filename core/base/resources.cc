#include "core/base/resources.h"

#include <sched.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/file.h"

namespace lockstep {
namespace {

std::string ReadOrEmpty(const std::string& path) { return ReadFile(path, 1 << 20).value_or(""); }

// Reads the `index`th word of a cgroup file. "max" and -1 mean no limit, and return nullopt.
std::optional<int64_t> ReadLimit(const std::string& path, size_t index = 0) {
  const std::vector<std::string> words = absl::StrSplit(ReadOrEmpty(path), ' ');
  int64_t value = 0;
  if (index >= words.size() || !absl::SimpleAtoi(words[index], &value) || value <= 0) return {};
  return value;
}

// The folders of this process's cgroup and its ancestors; a limit on any of them applies.
std::vector<std::string> CgroupFolders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  const std::string membership = ReadOrEmpty(root + "/proc/self/cgroup");
  for (const std::string_view line : absl::StrSplit(membership, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool is_v2 = fields[1].empty();
    if (!is_v2 && std::ranges::count(controllers, controller) == 0) continue;
    for (std::filesystem::path group = fields[2];; group = group.parent_path()) {
      folders.push_back(
          absl::StrCat(root, "/sys/fs/cgroup/", is_v2 ? "" : controller, group.string(), "/"));
      if (!group.has_relative_path()) break;
    }
  }
  return folders;
}

int64_t CoresInAffinityMask() {
  std::array<cpu_set_t, 16> mask{};  // One cpu_set_t holds only 1,024 cores.
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof(mask), mask.data());
}

std::atomic<int>& OwnShareOfCores() {
  static std::atomic<int> cores = AvailableCores();
  return cores;
}

}  // namespace

std::optional<int64_t> CoreQuota(const std::string& root) {
  std::optional<int64_t> cores;
  const auto apply = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period) cores = std::min(cores.value_or(INT64_MAX), *quota / *period);
  };
  for (const std::string& folder : CgroupFolders(root, "cpu")) {
    apply(ReadLimit(folder + "cpu.max", 0), ReadLimit(folder + "cpu.max", 1));
    apply(ReadLimit(folder + "cpu.cfs_quota_us"), ReadLimit(folder + "cpu.cfs_period_us"));
  }
  return cores;
}

int AvailableCores(const std::string& root) {
  return static_cast<int>(
      std::clamp<int64_t>(CoreQuota(root).value_or(INT64_MAX), 1, CoresInAffinityMask()));
}

void SetShareOfCores(int cores) { OwnShareOfCores() = cores; }
int ShareOfCores() { return OwnShareOfCores(); }

uint64_t AvailableMemory(const std::string& root) {
  struct sysinfo info{};
  PCHECK(sysinfo(&info) == 0);
  uint64_t bytes = (info.totalram + info.totalswap) * info.mem_unit;
  for (const std::string& folder : CgroupFolders(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (const auto limit = ReadLimit(folder + file)) bytes = std::min<uint64_t>(bytes, *limit);
    }
  }
  return bytes;
}

std::optional<int64_t> SpareTasks(const std::string& root) {
  std::optional<int64_t> spare;
  for (const std::string& folder : CgroupFolders(root, "pids")) {
    const std::optional<int64_t> most = ReadLimit(folder + "pids.max");
    if (!most) continue;
    const int64_t running = ReadLimit(folder + "pids.current").value_or(0);
    spare = std::clamp<int64_t>(*most - running, 0, spare.value_or(INT64_MAX));
  }
  return spare;
}

int64_t CountOutOfMemoryKills(const std::string& root) {
  for (const std::string& folder : CgroupFolders(root, "memory")) {
    const std::string text =
        ReadOrEmpty(folder + "memory.events") + ReadOrEmpty(folder + "memory.oom_control");
    for (std::string_view line : absl::StrSplit(text, '\n')) {
      int64_t kills = 0;
      if (absl::ConsumePrefix(&line, "oom_kill ") && absl::SimpleAtoi(line, &kills)) return kills;
    }
  }
  return 0;
}

std::string SystemRoot() {
  const char* root = std::getenv("LOCKSTEP_SYSTEM_ROOT");
  return root != nullptr ? root : "";
}

std::string ReadSystemLine(const std::string& path) {
  const std::string text = ReadOrEmpty(path);
  return text.substr(0, text.find('\n'));
}

std::string MachineId() {
  return absl::StrCat("boot ", ReadSystemLine("/proc/sys/kernel/random/boot_id"));
}

}  // namespace lockstep
