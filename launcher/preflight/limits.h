#ifndef LOCKSTEP_LAUNCHER_PREFLIGHT_LIMITS_H_
#define LOCKSTEP_LAUNCHER_PREFLIGHT_LIMITS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

// A setting of this machine that distributed jobs run into.
struct Limit {
  std::string name;
  std::string value;
  std::string advice;  // Empty unless the limit is low enough to cause trouble.
};

std::vector<Limit> FindLimits(int ranks);

// What a launcher is about to start on this machine. The default is a coordinator with no workers.
struct Demand {
  int workers = 0;
  int threads = 0;              // With which each worker computes or reads data.
  uint64_t bytes = 0;           // That each worker maps for the model.
  uint64_t snapshot_bytes = 0;  // Shared memory counts as a file.
};

// gRPC and OpenMP abort or hang when the system refuses them a descriptor, a thread or its stack.
// So these refuse a job that would come near a limit, and name that limit. CheckLimits must be
// called before gRPC starts its threads.
absl::Status CheckOpenFiles(int ranks_in_job);
absl::Status CheckLimits(const Demand& demand);

// Gives the bytes that are free where `folder` lies, unless its file system does not say.
std::optional<uint64_t> FreeDiskSpace(const std::string& folder);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PREFLIGHT_LIMITS_H_
