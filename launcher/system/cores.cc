#include "launcher/system/cores.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/base/arithmetic.h"
#include "core/base/file.h"
#include "core/base/resources.h"

namespace lockstep {
namespace {

using Mask = std::array<cpu_set_t, 16>;  // One cpu_set_t holds only 1,024 cores.

int NumberOr0(std::string_view text) {
  int number = 0;
  return absl::SimpleAtoi(text, &number) ? number : 0;
}

// Returns the core's NUMA node, socket, physical core and own number.
std::array<int, 4> PlaceOf(int core, const std::string& root) {
  const std::string folder = absl::StrCat(root, "/sys/devices/system/cpu/cpu", core);
  int node = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("node")) node = NumberOr0(absl::StripPrefix(name, "node"));
  }
  return {node, NumberOr0(ReadSystemLine(folder + "/topology/physical_package_id")),
          NumberOr0(ReadSystemLine(folder + "/topology/core_id")), core};
}

// An error is ignored, since the ranks can also run unbound.
void RunOn(const std::vector<int>& cores) {
  Mask mask{};
  for (const int core : cores) CPU_SET_S(core, sizeof(mask), mask.data());
  if (!cores.empty()) sched_setaffinity(0, sizeof(mask), mask.data());
}

}  // namespace

CoreLimits CoreLimits::OfThisProcess() {
  const auto mask = static_cast<int>(AllowedCores().size());
  // Linux cuts a mask of all cores down to the cpuset.
  std::vector<int> all(8 * sizeof(Mask));
  std::iota(all.begin(), all.end(), 0);
  const CoreBinding widest(all);
  return {mask, static_cast<int>(AllowedCores().size()), CoreQuota()};
}

int CoresPerTask(const CoreLimits& limits, int tasks, bool may_bind) {
  const int64_t pool = may_bind ? limits.cpuset : limits.mask;
  const int64_t share = std::min(pool, limits.quota.value_or(pool)) / tasks;
  return static_cast<int>(std::max<int64_t>(1, std::min<int64_t>(share, limits.mask)));
}

std::vector<std::vector<int>> DivideCores(std::vector<int> cores, int ranks, int threads,
                                          const std::string& root) {
  const bool has_slow_cores = Exists(root + "/sys/devices/cpu_atom");
  if (has_slow_cores || std::ssize(cores) < int64_t{ranks} * threads) return {};
  std::vector<std::array<int, 4>> places(cores.size());
  std::ranges::transform(cores, places.begin(), [&](int core) { return PlaceOf(core, root); });
  std::ranges::sort(places);
  std::ranges::transform(places, cores.begin(), [](const auto& place) { return place.back(); });
  std::vector<std::vector<int>> shares(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const Range share = EvenShare(std::ssize(cores), ranks, rank);
    shares[rank].assign(cores.begin() + share.begin, cores.begin() + share.end);
  }
  return shares;
}

std::vector<int> AllowedCores() {
  Mask mask{};
  sched_getaffinity(0, sizeof(mask), mask.data());
  std::vector<int> cores;
  for (int core = 0; core < static_cast<int>(8 * sizeof(mask)); ++core) {
    if (CPU_ISSET_S(core, sizeof(mask), mask.data())) cores.push_back(core);
  }
  return cores;
}

CoreBinding::CoreBinding(const std::vector<int>& cores) { RunOn(cores); }
CoreBinding::~CoreBinding() { RunOn(before_); }

}  // namespace lockstep
