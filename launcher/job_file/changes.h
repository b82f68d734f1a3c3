#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_CHANGES_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_CHANGES_H_

#include <string>
#include <vector>

#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

struct Change {
  std::string key;  // The key as --set writes it: "model.layers.2.out_features".
  std::string before;
  std::string after;
  // Where the new value was written, or the enclosing map if the value was removed.
  std::string origin;
  std::vector<std::string> inner_keys;  // The keys with values, if a whole map has come or gone.

  bool IsUnder(std::string_view section) const;
  // Whether it only moves, or replaces, a file or folder that the model's weights start from.
  bool IsOfFirstWeights() const;
  std::string Describe() const;  // "optimizer.lr from 0.1 to 0.01"
};

// Lists the differences between two resolved jobs.
std::vector<Change> FindChanges(const YamlNode& before, const YamlNode& after);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_CHANGES_H_
