#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_PLUGINS_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_PLUGINS_H_

#include "core/plugin/registry.h"
#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

// Loads the plugins that the job's `plugins` key lists, and makes their paths absolute in the tree.
// Call it before reading the other keys, since they may name what the plugins add.
absl::Status LoadPlugins(YamlNode& job, Registry& registry);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_PLUGINS_H_
