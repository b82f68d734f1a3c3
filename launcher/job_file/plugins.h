#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_PLUGINS_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_PLUGINS_H_

#include "core/plugin/registry.h"
#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

// Loads those that the job's `plugins` lists, and makes their paths absolute there. It comes before
// the other keys are read, since they may name what the plugins add.
absl::Status LoadPlugins(YamlNode& job, Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_PLUGINS_H_
