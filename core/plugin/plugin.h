// A plugin is a shared object that adds to the registry:
//
//   LOCKSTEP_PLUGIN(registry) {
//     registry.Add("my_device", lockstep::DeviceDef{...});
//     return absl::OkStatus();
//   }

#ifndef LOCKSTEP_CORE_PLUGIN_PLUGIN_H_
#define LOCKSTEP_CORE_PLUGIN_PLUGIN_H_

#include <string>

#include "core/plugin/registry.h"

// Raise this version with every change to a header that plugins include.
#ifndef LOCKSTEP_PLUGIN_VERSION
#define LOCKSTEP_PLUGIN_VERSION 10
#endif

namespace lockstep {

// `version` stays first in every release, so that any loader can read it.
struct PluginEntry {
  int version;
  absl::Status (*add_to)(Registry&);
};

// Checks the version before it calls anything. A plugin is never unloaded, and loading it into the
// same registry again does nothing.
absl::Status LoadPlugin(const std::string& path, Registry& registry);

}  // namespace lockstep

// NOLINTBEGIN(bugprone-macro-parentheses)
#define LOCKSTEP_PLUGIN(registry)                                                           \
  [[gnu::visibility("hidden")]] absl::Status LockstepAddTo(lockstep::Registry&);            \
  extern "C" [[gnu::visibility("default")]] const lockstep::PluginEntry kLockstepPlugin = { \
      LOCKSTEP_PLUGIN_VERSION, LockstepAddTo};                                              \
  absl::Status LockstepAddTo(lockstep::Registry& registry)
// NOLINTEND(bugprone-macro-parentheses)

#endif  // LOCKSTEP_CORE_PLUGIN_PLUGIN_H_
