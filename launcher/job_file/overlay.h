// Puts a job's tree together from its file, the files that it extends, and --set.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_OVERLAY_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_OVERLAY_H_

#include <span>
#include <string>

#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

// Each of `settings` is "KEY=VALUE", with a dotted key and a YAML value. If `path` is empty, the
// tree holds only the settings.
absl::StatusOr<YamlNode> LoadJobTree(const std::string& path,
                                     std::span<const std::string> settings);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_OVERLAY_H_
