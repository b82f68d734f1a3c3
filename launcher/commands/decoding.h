// How tokens are chosen, and when a text ends. Each published setting is applied or refused.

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

// Flags take precedence over the published settings, and those over the default.
absl::StatusOr<Decoding> ChooseDecoding(const GenerationConfig& published,
                                        const DecodingFlags& flags, int64_t prompt_length,
                                        int64_t default_new_tokens);

std::string NoteOnCutAnswer(const Decoding& decoding);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_DECODING_H_
