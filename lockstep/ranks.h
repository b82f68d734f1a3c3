// Public: ranks as threads, each with a device and a checked communicator.

#ifndef LOCKSTEP_LOCKSTEP_RANKS_H_
#define LOCKSTEP_LOCKSTEP_RANKS_H_

#include <functional>
#include <string>

#include "lockstep/compiler.h"

// IWYU pragma: begin_exports
#include "core/collective/rank_context.h"
#include "core/device/region.h"
#include "core/plugin/plugin.h"
#include "lockstep/builtins.h"
// IWYU pragma: end_exports

namespace lockstep {

struct RankOptions {
  int count = 1;
  std::string device = "cpu";  // `device` and `communicator` are names in the registry.
  std::string communicator = "host";
  int threads = 1;  // The number of threads for each rank's kernels.
  Precision precision = Precision::kFp32;
  bool deterministic = false;  // Kernels must give the same bits every time.
};

// Opens each rank's device, connects the ranks, checks every link, and calls `body` on each rank's
// thread. Errors are as in RunThreadGroup. A bad link is an error, since no other communicator is
// tried.
absl::Status RunOnThreads(const Registry& registry, const RankOptions& options,
                          const std::function<absl::Status(const RankContext&)>& body);

}  // namespace lockstep

#endif  // LOCKSTEP_LOCKSTEP_RANKS_H_
