// A language model's published settings for generation, under transformers' names.

#ifndef LOCKSTEP_LAUNCHER_RUN_GENERATION_CONFIG_H_
#define LOCKSTEP_LAUNCHER_RUN_GENERATION_CONFIG_H_

#include <string>

#include "core/train/job.h"
#include "nlohmann/json.hpp"

namespace lockstep {

struct GenerationConfig {
  nlohmann::json settings;  // An object with no nulls.
  std::string path;         // The file that they come from. It is empty if none has any.

  std::string Format() const { return settings.dump(2) + "\n"; }
};

// Reads the settings of the run that the job's weights come from, first in its export, or else
// those in the pretrained folder. As in transformers, config.json stands in for a missing
// generation_config.json.
//
// `eos_token_id` gains the tokens that end the model's texts by its config or its tokenizer. If the
// job has changed a token id of the config, that id replaces the published one.
absl::StatusOr<GenerationConfig> ReadGenerationConfig(const Job& job, const Tokenizer& tokenizer);

// Gives the ids in a setting that may hold one id or a list.
Ints TokenIdsIn(const nlohmann::json& settings, const char* key);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_GENERATION_CONFIG_H_
