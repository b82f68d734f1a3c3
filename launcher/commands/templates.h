// The jobs that `lockstep init` writes.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_TEMPLATES_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_TEMPLATES_H_

#include <span>
#include <string>

#include "core/base/attrs.h"
#include "launcher/commands/samples.h"

namespace lockstep {

struct JobTemplate {
  const char* name;
  const char* purpose;
  const char* job;
  const char* data;  // The file or folder that the job reads.
  absl::StatusOr<SampleFiles> (*make_data)(const std::string& path);
  const char* use;  // The arguments that try the trained model, which is in RUN_DIR.
};

// The first template is the default.
std::span<const JobTemplate> JobTemplates();
Strings JobTemplateNames();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_TEMPLATES_H_
