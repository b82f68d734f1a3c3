// Turns YAML into a setting's value, and back.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_VALUES_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_VALUES_H_

#include <string>

#include "core/base/params.h"
#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

// Replaces a leading ~ and each ${VAR}. $${ stands for ${ itself.
absl::StatusOr<std::string> ExpandPath(const std::string& path);

// Paths come back absolute. Errors start with the node's origin.
absl::StatusOr<Attr> ReadValue(const Param& param, const YamlNode& node);

// Returns an entry that reads back as `value`, in ReadValue and in other YAML readers.
YamlNode WriteValue(const Param& param, const Attr& value);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_VALUES_H_
