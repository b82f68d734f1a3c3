#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_CHANGES_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_CHANGES_H_

#include <string>
#include <vector>

#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

struct Change {
  std::string key;  // As for --set: "model.layers.2.out_features".
  std::string before;
  std::string after;
  std::string origin;  // Where the new value, or the map that now lacks one, was written.

  bool IsUnder(std::string_view section) const;
  std::string Describe() const;  // "optimizer.lr from 0.1 to 0.01"
};

// How two resolved jobs differ.
std::vector<Change> FindChanges(const YamlNode& before, const YamlNode& after);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_CHANGES_H_
