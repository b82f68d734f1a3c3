// YAML as a plain tree in which every node knows where it was written.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_YAML_TREE_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_YAML_TREE_H_

#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace lockstep {

struct YamlNode {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string key;     // Set if the node is a map's entry.
  std::string origin;  // Such as "job.yaml:12". For a map's entry, this is where the key is.
  std::string text;    // Set if the node is a scalar.
  bool quoted = false;
  // True for a null from an overlay, as opposed to a value that was left blank.
  bool deletes = false;
  std::vector<YamlNode> children;
  bool is_from_setting = false;  // It comes from --set rather than from a file.

  bool is(Kind other) const { return kind == other; }

  // Returns a map's entry, which may be a YAML null, or nullptr if the key is absent.
  const YamlNode* Find(std::string_view name) const;
  YamlNode* Find(std::string_view name);
  // Replaces the entry with the same key, or appends it.
  YamlNode& Put(YamlNode entry);
};

inline constexpr size_t kMaxYamlBytes = 4 << 20;

// Expands aliases and merge keys, and refuses repeated keys and trees that are absurdly large or
// deep. Origins are "<source>:<line>", or just `source` if `with_lines` is false.
absl::StatusOr<YamlNode> ParseYaml(const std::string& text, const std::string& source,
                                   bool with_lines = true);

// Leaves out null entries.
std::string FormatYaml(const YamlNode& node);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_YAML_TREE_H_
