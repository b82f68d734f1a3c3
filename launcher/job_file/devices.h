// Finds the devices, and the plugins that come with the program for them. Those are loaded only
// when needed, so one installation runs on machines with and without GPUs.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_DEVICES_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_DEVICES_H_

#include <filesystem>
#include <string>

#include "core/device/device.h"
#include "core/plugin/registry.h"
#include "launcher/job_file/schema.h"
#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

std::filesystem::path PluginFolder();

// The registry's, and those that the plugins in that folder would add.
BackEndChoices ChoicesWithBundled(const Registry& registry);

// Loads "cuda.so" or "nccl.so" from there. That starts no driver.
absl::Status LoadBundled(const std::string& file, Registry& registry);

// ListDevices for cuda.so, which must be loaded. NOT_FOUND if there is no GPU to be seen.
absl::StatusOr<Inventory> ListGpus(const Registry& registry);

// Adds what the job's `device` asks for, and for `auto` what the machine has. UNAVAILABLE if it has
// a GPU that cannot be used, which must never be a quiet switch to the CPU.
absl::Status LoadDeviceOf(const YamlNode& job, Registry& registry);

// If the job names it, which would otherwise look like a misspelling.
absl::Status CheckNcclIsLoaded(const YamlNode& job, const Registry& registry);

// For a worker, whose launcher has done the above.
absl::Status LoadChosenDevice(const std::string& kind, Registry& registry);

// Asks a forked process, so that a driver can neither hang nor stay in this one. Call it before
// there are threads.
absl::StatusOr<Inventory> ListDevices(const Registry& registry, const std::string& kind);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_DEVICES_H_
