// The adapter_config.json of a PEFT folder.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_PEFT_CONFIG_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_PEFT_CONFIG_H_

#include <filesystem>
#include <memory>
#include <string>

#include "core/model/model_family.h"
#include "nlohmann/json_fwd.hpp"

namespace lockstep {

class PeftConfig {
 public:
  // Refuses any option that changes what the adapter computes, and that is not implemented.
  static absl::StatusOr<PeftConfig> Read(const std::filesystem::path& folder);
  // Gives the name or path of the model that the adapter is for, or an empty string.
  static std::string BaseModelOf(const std::filesystem::path& folder);

  // Those of model.lora, without target_modules.
  const Attrs& settings() const { return settings_; }
  // Gives target_modules as LoraSpec takes them. PEFT can also choose modules by regular
  // expressions, exclusions and layers, so this reads which ones the folder has weights for.
  // `family` is null for a list of layers.
  absl::StatusOr<Strings> FindTargets(const FamilyDef* family) const;

 private:
  std::filesystem::path folder_;
  std::shared_ptr<const nlohmann::json> config_;
  Attrs settings_;
};

// Gives the config with which PEFT adapts the same modules as `model` does. It names no base model.
nlohmann::json DescribeForPeft(const LoraSpec& lora, const Model& model, bool is_language_model);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_PEFT_CONFIG_H_
