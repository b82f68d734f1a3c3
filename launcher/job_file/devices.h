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

// Returns the registry's devices and communicators, and those that the bundled plugins would add.
BackEndChoices ChoicesWithBundled(const Registry& registry);

// Loads "cuda.so" or "nccl.so" from PluginFolder. Loading starts no driver.
absl::Status LoadBundled(const std::string& file, Registry& registry);

// Calls ListDevices for cuda.so, which must be loaded. Returns NOT_FOUND if no GPU is visible.
absl::StatusOr<Inventory> ListGpus(const Registry& registry);

// Loads the plugins that the job's `device` needs, or for `auto` those that suit the machine.
// Returns UNAVAILABLE if the machine has a GPU that cannot be used, so that a job never switches to
// the CPU silently.
absl::Status LoadDeviceOf(const YamlNode& job, Registry& registry);

// Fails if the job names an NCCL communicator and the plugin is not loaded. Without this check, the
// name would be taken for a misspelling.
absl::Status CheckNcclIsLoaded(const YamlNode& job, const Registry& registry);

// Loads, in a worker, the plugins for the device that its launcher chose with LoadDeviceOf.
absl::Status LoadChosenDevice(const std::string& kind, Registry& registry);

// Lists the devices in a forked process, so that a driver can neither hang this process nor stay
// loaded in it. Call it before there are other threads.
absl::StatusOr<Inventory> ListDevices(const Registry& registry, const std::string& kind);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_DEVICES_H_
