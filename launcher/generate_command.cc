#include "launcher/generate_command.h"

namespace lockstep {

ExitCode GenerateCommand(Registry&, const JobOptions&, const GenerateOptions&) {
  return ExitCode::kFailed;
}

}  // namespace lockstep
