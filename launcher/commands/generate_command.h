#ifndef LOCKSTEP_LAUNCHER_COMMANDS_GENERATE_COMMAND_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_GENERATE_COMMAND_H_

#include <optional>
#include <string>
#include <vector>

#include "launcher/commands/commands.h"

namespace lockstep {

struct GenerateOptions {
  std::optional<std::string> prompt;      // Exactly one of these two.
  std::optional<std::string> prompt_ids;  // "1,2,3"
  int64_t max_new_tokens = 100;
  double temperature = 1;  // 0 always takes the likeliest token.
  int64_t top_k = 0;       // 0: all.
  uint64_t seed = 0;
};

ExitCode GenerateCommand(Registry& registry, const JobOptions& job, const GenerateOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_GENERATE_COMMAND_H_
