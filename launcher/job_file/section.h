#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_SECTION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_SECTION_H_

#include <string>

#include "launcher/job_file/keys.h"
#include "launcher/job_file/yaml_tree.h"

namespace lockstep {

// One map of the job file. Read also rewrites the map as job.yaml shows it, with defaults filled in
// and absolute paths. A section is valid until its parent is read or gains a key.
class Section {
 public:
  // `title` names the section in messages, as in "data.train".
  static absl::StatusOr<Section> Of(YamlNode& node, std::string title);

  const std::string& origin() const { return node_->origin; }
  std::string OriginOf(std::string_view key) const;
  // Whether that origin is a --set.
  bool IsFromSetting(std::string_view key) const;

  // Returns nullptr if the key is absent or its value is null.
  YamlNode* Get(std::string_view key) const;
  absl::StatusOr<Section> Require(std::string_view key) const;
  // Adds an empty map, so that reading it fills in all its defaults.
  void AddEmptyIfAbsent(const std::string& key);

  // Refuses any key that is not in `keys`.
  absl::StatusOr<Attrs> Read(const Keys& keys);
  // Reads one key before the others, for a `type` that decides what they are.
  absl::StatusOr<std::string> Peek(const Param& param) const;

 private:
  Section(YamlNode& node, std::string title) : node_(&node), title_(std::move(title)) {}
  absl::Status CheckKeys(const Keys& keys) const;
  absl::Status Missing(std::string_view key, std::string_view advice) const;
  std::string TitleOf(std::string_view key) const;

  YamlNode* node_;
  std::string title_;
};

inline constexpr std::string_view kRootTitle = "the job";

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_SECTION_H_
