// How `generate` chooses tokens and when it stops. Each published setting is applied or refused.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_DECODING_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_DECODING_H_

#include "core/infer/token_sampler.h"
#include "launcher/commands/commands.h"
#include "launcher/run/generation_config.h"

namespace lockstep {

struct Decoding {
  TokenSampler sampler;
  Ints end_ids;
  int64_t max_new_tokens = 0;
};

// Flags take precedence over the published settings.
absl::StatusOr<Decoding> ChooseDecoding(const GenerationConfig& published,
                                        const GenerateOptions& flags, int64_t prompt_length);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_DECODING_H_
