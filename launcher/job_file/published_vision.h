// What a published image classifier's folder says of its inputs and labels. Each statement becomes
// a setting of the model's config, or is refused. An export says the same in timm's form.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_PUBLISHED_VISION_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_PUBLISHED_VISION_H_

#include <string>

#include "core/data/data_record.h"
#include "core/model/model_spec.h"
#include "launcher/job_file/section.h"
#include "nlohmann/json_fwd.hpp"

namespace lockstep {

// Turns the config.json that timm wrote in `folder` into the family's settings. It also reads any
// preprocessor_config.json there. Errors name their file.
absl::Status TranslateTimm(const std::string& folder, nlohmann::json& config);

// Whether timm's `config` is of a ResNet that the family implements.
bool IsPlainTimmResNet(const nlohmann::json& config, bool ignores_options);

// Turns the settings of one of transformers' image processors into those of timm's pretrained_cfg.
absl::StatusOr<nlohmann::json> TranslateProcessor(nlohmann::json processor);

// Gives `data` the defaults that `inputs` states in the form of pretrained_cfg.
absl::Status TakeImageDefaults(const nlohmann::json& inputs, const std::string& origin,
                               DataSpec& data);
// Says in that form how a run has read its images. It may have keys that timm lacks.
nlohmann::json DescribeImages(const DataRecord& record);

// Gives `data` the defaults that the model's `config` holds. `section` is where it was written.
absl::Status TakeImageDefaults(const Section& section, const Attrs& config, DataSpec& data);

// Returns timm's config.json for a ResNet that was trained as `record` says.
nlohmann::json DescribeForTimm(const ModelSpec& spec, const DataRecord& record, int64_t outputs);

// For a job that resumes `earlier`: where `job` leaves the head's size to the data, or takes an
// image setting from the folder that `earlier` did not, `earlier` decides. Both are resolved jobs.
// Returns whether `job` has changed.
bool KeepVisionSettings(const YamlNode& earlier, YamlNode& job);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_PUBLISHED_VISION_H_
