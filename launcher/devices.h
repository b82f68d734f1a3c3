// Finds the devices, and the plugins that come with the program for them. Those are loaded only
// when needed, so one installation runs on machines with and without GPUs.

#ifndef LOCKSTEP_LAUNCHER_DEVICES_H_
#define LOCKSTEP_LAUNCHER_DEVICES_H_

#include <filesystem>
#include <string>

#include "core/device/device.h"
#include "core/plugin/registry.h"
#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

std::filesystem::path PluginFolder();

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

#endif  // LOCKSTEP_LAUNCHER_DEVICES_H_
