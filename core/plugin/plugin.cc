#include "core/plugin/plugin.h"

#include <dlfcn.h>

namespace lockstep {
namespace {

struct LoadedPlugin {
  static constexpr std::string_view kKind = "loaded plugin";
};

}  // namespace

absl::Status LoadPlugin(const std::string& path, Registry& registry) {
  // Symbols are bound lazily. Otherwise a plugin of another version would fail to load on a missing
  // function, before its version could be checked.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) {
    const std::string_view why = dlerror();
    return Invalid("cannot load the plugin: ", why,
                   why.starts_with("liblockstep.so")
                       ? "; run the installation that it was built against, or rebuild it"
                       : "");
  }
  const auto* entry = static_cast<const PluginEntry*>(dlsym(library, "kLockstepPlugin"));
  if (entry == nullptr) {
    return Invalid(path, " is not a Lockstep plugin; define one with LOCKSTEP_PLUGIN");
  }
  if (entry->version != LOCKSTEP_PLUGIN_VERSION) {
    return Invalid(path, " was built for plugin version ", entry->version,
                   ", and this Lockstep has version ", LOCKSTEP_PLUGIN_VERSION,
                   "; rebuild it against this Lockstep's headers");
  }
  const std::string identity = absl::StrCat(absl::Hex(entry));
  if (registry.Find<LoadedPlugin>(identity).ok()) return absl::OkStatus();
  registry.Add(identity, LoadedPlugin());
  LS_TRY(At(path, entry->add_to(registry)));
  return At(path, registry.status());
}

}  // namespace lockstep
