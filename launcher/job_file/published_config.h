// The config.json of a Hugging Face folder, as transformers and timm write it.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_PUBLISHED_CONFIG_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_PUBLISHED_CONFIG_H_

#include <string>

#include "core/model/model_family.h"
#include "launcher/job_file/yaml_tree.h"
#include "nlohmann/json_fwd.hpp"

namespace lockstep {

struct PublishedConfig {
  std::string type;   // A FamilyDef in the registry.
  YamlNode settings;  // A map of the settings, under the family's names for them.
};

// Reads one of a published folder's files of settings.
absl::StatusOr<nlohmann::json> ReadJsonObject(const std::string& path);

// `origin` is where the job names the folder.
absl::StatusOr<PublishedConfig> ReadPublishedConfig(const Registry& registry,
                                                    const std::string& folder,
                                                    const std::string& origin);

// Whether the folder holds a model of transformers or timm that no family implements, other than a
// causal language model. For a job that `has_config`, a ResNet with options counts as the
// family's, since the job may remove them.
bool LacksFamily(const Registry& registry, const std::string& folder, bool has_config);

// Refuses a key from the config.json in `folder` that the family does not know.
absl::Status CheckAllAreImplemented(const FamilyDef& family, const YamlNode& settings,
                                    const std::string& folder);

// Removes the keys that have no effect. Fails if a fixed option has an unsupported value.
absl::Status DropIdleSettings(const FamilyDef& family, YamlNode& settings);

// Gives the config.json for a language model.
nlohmann::json MakePublishedConfig(const ModelSpec& spec, const FamilyDef& family);

// Describes each way in which `config` makes the published weights compute something else, or end
// their texts otherwise, as in "rope_theta from 50.0 to 10.0".
Strings FindOverrides(const FamilyDef& family, const YamlNode& published, const Attrs& config);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_PUBLISHED_CONFIG_H_
