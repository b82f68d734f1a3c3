// The forms that transformers' versions give a language model's config.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_DECODER_CONFIG_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_DECODER_CONFIG_H_

#include "launcher/job_file/yaml_tree.h"
#include "nlohmann/json_fwd.hpp"

namespace lockstep {

// Turns the config of a Gemma 3 that also sees images into that of its language model. Any other
// config stays as it is.
void TakeTextConfig(nlohmann::json& config);

// Gives rotary positions the form that every version reads: `rope_theta`, `rope_local_base_freq`,
// and a `rope_scaling` with a `rope_type`, or a null for none. What has no such form stays in
// `rope_parameters`.
void UnifyRopeSettings(YamlNode& config);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_DECODER_CONFIG_H_
