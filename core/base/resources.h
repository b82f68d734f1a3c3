// What this process may use, which in a container or under a scheduler is less than the machine.

#ifndef LOCKSTEP_CORE_BASE_RESOURCES_H_
#define LOCKSTEP_CORE_BASE_RESOURCES_H_

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep {

// Returns the cgroup's (v1 or v2) CPU quota in whole cores, if it has one. /proc and /sys are read
// under `root`.
std::optional<int64_t> CoreQuota(const std::string& root = "");

// Returns the number of cores in the affinity mask, capped by that quota, and at least 1.
int AvailableCores(const std::string& root = "");

// Processes that run under one limit divide it. The share is AvailableCores until it is set.
void SetShareOfCores(int cores);
int ShareOfCores();

// Returns the size of memory and swap in bytes, capped by the cgroup's limit.
uint64_t AvailableMemory(const std::string& root = "");

// Returns how many more processes and threads the cgroup allows, if it has a limit.
std::optional<int64_t> SpareTasks(const std::string& root = "");

// Returns how many processes of this cgroup were killed for lack of memory, or 0 if unknown.
int64_t CountOutOfMemoryKills(const std::string& root = "");

// Returns the prefix for /sys, /proc and /dev when looking for hardware. It is LOCKSTEP_SYSTEM_ROOT
// if that is set, and otherwise empty.
std::string SystemRoot();

// Returns the first line of a small file, or an empty string if it cannot be read.
std::string ReadSystemLine(const std::string& path);

// Returns an id that is the same in all processes under one running kernel.
std::string MachineId();

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_BASE_RESOURCES_H_
