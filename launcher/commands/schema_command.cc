#include <filesystem>

#include "core/plugin/plugin.h"
#include "launcher/commands/commands.h"
#include "launcher/job_file/devices.h"
#include "launcher/job_file/schema.h"

namespace lockstep {

ExitCode SchemaCommand(Registry& registry, const Strings& plugins) {
  for (const std::string& plugin : plugins) {
    // A bare name would be looked for among the system's libraries.
    const absl::Status loaded = LoadPlugin(std::filesystem::path(".") / plugin, registry);
    if (!loaded.ok()) return PrintSetupError(At("--plugin", loaded));
  }
  std::cout << JobSchema(registry, ChoicesWithBundled(registry));
  return ExitCode::kDone;
}

}  // namespace lockstep
