#ifndef LOCKSTEP_LAUNCHER_COMMANDS_PREDICT_COMMAND_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_PREDICT_COMMAND_H_

#include <optional>
#include <string>

#include "launcher/commands/commands.h"

namespace lockstep {

struct PredictOptions {
  std::string inputs;
  std::string output;  // Empty: standard output.
};

ExitCode PredictCommand(Registry& registry, const JobOptions& job, const PredictOptions& options);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_PREDICT_COMMAND_H_
